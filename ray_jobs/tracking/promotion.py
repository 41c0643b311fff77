"""Recording an audit on registered versions, and moving the `champion` alias."""

from typing import Any

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion

from ray_jobs.tracking.registry import START_TIME_KEY, search_run_versions
from securet2i_core.config.schema import AuditConfig
from securet2i_core.utils.errors import UserError

CHAMPION_ALIAS = "champion"
SAMPLE_SIZE_KEYS = {"max_images", "limit_images", "encoded_images"}


def record_audit(
    client: MlflowClient,
    record: dict[str, Any],
    passed: bool,
    settings: AuditConfig,
    promote: bool = False,
) -> dict[str, Any]:
    """Tag each version of the run in `record` with the audit, and move or remove the alias.

    A pass promotes a version only with default or stricter `settings`, and replaces a newer
    champion only with `promote`. A failure removes the alias. Returns `champion`, which is whether
    a version was promoted, and `registry`, the messages for the user."""
    versions = search_run_versions(client, record["run_id"])
    if not versions and (registered := record.get("registered")):
        raise UserError(
            f"MLFLOW_TRACKING_URI: this store has no version of {registered['name']} from this "
            "run; select the run's store, or register the run in this one"
        )
    relaxed_keys = find_relaxed_keys(settings)
    status = "failed" if not passed else "relaxed" if relaxed_keys else "passed"
    for version in versions:
        _tag_version(client, version, status, settings)

    messages, is_promoted = [], False
    for name, version in {version.name: version for version in versions}.items():
        champion = _find_champion(client, name)
        label = f"{name} version {version.version}"
        if status == "failed":
            if champion and champion.run_id == version.run_id:
                client.delete_registered_model_alias(name, CHAMPION_ALIAS)
                messages.append(f"{name} has no champion now: version {champion.version} failed.")
        elif status == "relaxed":
            keys = ", ".join(f"audit.{key}" for key in relaxed_keys)
            messages.append(f"{label} is not promoted. Less strict than the default: {keys}.")
        elif champion and _is_older(version, champion) and not promote:
            messages.append(
                f"{label} is not promoted: the champion, version {champion.version}, is newer. "
                "--promote replaces it."
            )
        else:
            client.set_registered_model_alias(name, CHAMPION_ALIAS, version.version)
            messages.append(f"{label} is now the champion in the registry.")
            is_promoted = True
    return {"champion": is_promoted, "registry": messages}


def find_relaxed_keys(settings: AuditConfig) -> list[str]:
    """Return the keys of `settings` that are less strict than their defaults."""
    defaults = type(settings)().model_dump()

    def is_relaxed(key: str, value: Any) -> bool:
        if key in SAMPLE_SIZE_KEYS or key.startswith("min_"):
            return bool(value < defaults[key])
        return bool(value > defaults[key] if key.startswith("max_") else value != defaults[key])

    return [key for key, value in settings.model_dump().items() if is_relaxed(key, value)]


def _tag_version(
    client: MlflowClient, version: ModelVersion, status: str, settings: AuditConfig
) -> None:
    if status == "relaxed" and version.tags.get("audit", status) != status:
        return  # A relaxed pass is weaker evidence than the result that the tags hold.
    tags = {f"audit.{key}": str(value) for key, value in settings.model_dump().items()}
    for key, value in (tags | {"audit": status}).items():
        client.set_model_version_tag(version.name, version.version, key, value)


def _find_champion(client: MlflowClient, name: str) -> ModelVersion | None:
    number = client.get_registered_model(name).aliases.get(CHAMPION_ALIAS)
    return None if number is None else client.get_model_version(name, number)


def _is_older(version: ModelVersion, champion: ModelVersion) -> bool:
    """Return whether `version` was registered before `champion`, or has older lists."""
    if int(version.version) < int(champion.version):
        return True
    is_same_run = version.run_id == champion.run_id
    return not is_same_run and _get_start_time(version) < _get_start_time(champion)


def _get_start_time(version: ModelVersion) -> int:
    return int(version.tags.get(START_TIME_KEY, version.creation_timestamp))
