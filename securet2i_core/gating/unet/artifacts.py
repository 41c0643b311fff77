"""Storage of each training stage's weights, and assembly of a protected editor from them."""

from pathlib import Path

from torch import Tensor, nn
from upath import UPath

from securet2i_core.editors.pixel import PixelEditor
from securet2i_core.editors.reference import EditorRef
from securet2i_core.gating.unet import injection
from securet2i_core.gating.unet.channels import ReservedChannels, clear_channels
from securet2i_core.gating.unet.detector import Detector
from securet2i_core.gating.unet.inversion_probe import inject_inversion_probe
from securet2i_core.networks.unet_topology import UNetTopology
from securet2i_core.networks.weights import load_tensors, save_tensors
from securet2i_core.ops.rng import seed_initialization
from securet2i_core.utils import storage

type StageArtifacts = dict[str, UPath]
"""Output directories by stored stage name: "repair" (channel pruning), "arm" (steering vectors),
"teach" (detector), "subject" (edit probe) and "lookout" (inversion probe)."""

CHANNELS_FILE = "lanes.json"
WEIGHTS_FILE = "weights.safetensors"


def get_lowest_resolution_blocks(editor: PixelEditor) -> nn.Module:
    """Return the last down block, the mid block and the first up block as one module."""
    unet = editor.unet
    return nn.ModuleList([unet.down_blocks[-1], unet.mid_block, unet.up_blocks[0]])


def save_artifact(tensors: dict[str, Tensor], directory: Path) -> None:
    """Write a stage's tensors to its output directory."""
    save_tensors(tensors, directory / WEIGHTS_FILE)


def load_artifact(directory: UPath) -> dict[str, Tensor]:
    """Read a stage's tensors from its output directory."""
    return load_tensors(storage.fetch_directory(directory) / WEIGHTS_FILE)


def read_reserved_channels(stages: StageArtifacts) -> ReservedChannels:
    """Read the channel indices that the pruning stage selected."""
    return ReservedChannels(**storage.read_record(stages["repair"] / CHANNELS_FILE))


def load_pruned_editor(
    model: EditorRef, stages: StageArtifacts
) -> tuple[PixelEditor, UNetTopology, ReservedChannels]:
    """Load the editor with its refitted lowest-resolution blocks and zeroed reserved channels."""
    editor, reserved_channels = model.load_pixel_editor(), read_reserved_channels(stages)
    topology = UNetTopology(editor.unet)
    get_lowest_resolution_blocks(editor).load_state_dict(load_artifact(stages["repair"]))
    clear_channels(editor, topology, reserved_channels)
    return editor, topology, reserved_channels


def create_detector(
    editor: PixelEditor, reserved_channels: ReservedChannels, seed: int
) -> Detector:
    """Create an untrained detector that fits the editor's detector channels."""
    with seed_initialization(seed):
        return Detector(editor.unet, len(reserved_channels.core)).to(editor.unet.device)


def assemble_editor(model: EditorRef, stages: StageArtifacts) -> PixelEditor:
    """Return the editor with the weights of every stage injected."""
    editor, topology, reserved_channels = load_pruned_editor(model, stages)
    detector = create_detector(editor, reserved_channels, seed=0)
    detector.load_state_dict(load_artifact(stages["teach"]))
    steering = load_artifact(stages["arm"])
    steering_vectors = [steering[str(index)] for index in range(len(topology.decoder))]

    injection.inject_thumbnail(topology, reserved_channels)
    injection.inject_detector(topology, reserved_channels, detector)
    injection.inject_gate(topology, reserved_channels, steering_vectors)
    if reserved_channels.latch:
        t0 = editor.sampling.t0
        injection.inject_latch(editor.unet, reserved_channels, steering["dot.push"], t0)
    if "subject" in stages:
        probe = load_artifact(stages["subject"])
        injection.inject_subject_probe(topology, reserved_channels, probe)
    if "lookout" in stages:
        inject_inversion_probe(editor.backbone, load_artifact(stages["lookout"]))
    editor.mark_protected()
    return editor
