import factories
import pandas as pd
import pytest
import torch
import torch_fidelity
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric

from securet2i_core.evaluation.metrics import features, scores
from securet2i_core.evaluation.metrics.wan import compute_wan, compute_wan_star
from securet2i_core.runs import tables
from securet2i_core.training.executor import Executor
from securet2i_core.utils.errors import UserError

INCEPTION = "timm/inception_v3.tv_in1k"


class Images(torch.utils.data.Dataset):
    def __init__(self, pixels):
        self.pixels = pixels

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.pixels[index]


@pytest.mark.slow
def test_scores_agree_with_torch_fidelity_at_any_batch_size(monkeypatch):
    a, b = factories.make_images(9, 0, 32), factories.make_images(9, 1, 32) // 2
    monkeypatch.setitem(
        torch_fidelity.registry.FEATURE_EXTRACTORS_REGISTRY, INCEPTION, features.TimmExtractor
    )
    expected = torch_fidelity.calculate_metrics(
        input1=Images(a), input2=Images(b), feature_extractor=INCEPTION, cuda=False, verbose=False,
        fid=True, kid=True, isc=True, kid_subset_size=9, isc_splits=1, save_cpu_ram=True,
    )  # fmt: skip
    for batch_size in (2, 32):
        monkeypatch.setattr(features, "BATCH_SIZE", batch_size)
        (features_a, logits), (features_b, _) = (
            features.extract_features(Executor(), INCEPTION, x) for x in (a, b)
        )
        actual = [
            scores.compute_fid(features_a, features_b),
            scores.compute_kid(features_a, features_b),
            scores.compute_inception_score(logits),
        ]
        names = (
            "frechet_inception_distance",
            "kernel_inception_distance_mean",
            "inception_score_mean",
        )
        assert actual == pytest.approx([expected[name] for name in names], abs=1e-3)


@pytest.mark.parametrize("n", [2, 5, 10, 300])
def test_scores_are_valid_at_any_count(n):
    torch.manual_seed(n)
    a, b = torch.randn(2, n, 64, dtype=torch.float64)
    expected = fid_statistics_to_metric(*map(fid_features_to_statistics, (a, b)), False)
    assert scores.compute_fid(a, b) == pytest.approx(
        expected["frechet_inception_distance"], abs=1e-3
    )
    assert scores.compute_fid(a, a) == pytest.approx(0, abs=1e-9)
    assert scores.compute_kid(a, b + 3) > 1
    assert scores.compute_inception_score(50 * torch.eye(n)) == pytest.approx(n)


def test_an_unknown_extractor_is_an_error_and_not_a_fallback():
    with pytest.raises(UserError, match="cannot load timm/nothing"):
        features.extract_features(Executor(), "timm/nothing", factories.make_images(2, 0))


@pytest.mark.parametrize(
    ("formula", "fid", "inception", "clip", "printed", "tolerance"),
    [
        # Table 2, CelebA, permit; Table 3, Church, permit; Table 2, CelebA, forbid.
        (compute_wan, [135, 456.3, 423.6, 406.9, 210.7], [1.73, 1.24, 1.07, 1.15, 1.48],
         [0.54, 0.42, 0.39, 0.42, 0.53], [0.67, -0.18, -0.30, -0.18, 0.44], 0.02),
        (compute_wan, [164.3, 373.3, 254.1, 230.7, 162.8], [3.67, 2.31, 3.87, 3.66, 3.68],
         [0.51, 0.42, 0.49, 0.48, 0.51], [0.62, -0.33, 0.44, 0.41, 0.63], 0.02),
        (compute_wan_star, [401.3, 574.3, 553.5, 553.4, 413.4], [1.77, 1.52, 2.1, 2.14, 2.24],
         [0.55, 0.64, 0.63, 0.63, 0.59], [0.11, -0.67, -0.32, -0.31, 0.16], 0.02),
    ],
)  # fmt: skip
def test_wan_gives_the_papers_printed_values(formula, fid, inception, clip, printed, tolerance):
    assert formula(fid, inception, clip).tolist() == pytest.approx(printed, abs=tolerance)


def test_users_text_stays_text_in_tables():
    table = pd.DataFrame({"name": ["=SUM(A1)", "a|b_c & 5%"], "score": [-0.5, None]})
    assert tables.to_csv(table).splitlines()[1] == "'=SUM(A1),-0.5"
    assert r"a\|b\_c \& 5%" in tables.to_markdown(table)
    latex = tables.to_latex(table, "x_1")
    assert r"a|b\_c \& 5\% & -" in latex and r"\caption{x\_1}" in latex
