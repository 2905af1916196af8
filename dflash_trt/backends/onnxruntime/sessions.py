"""Starting a session of ONNX Runtime."""

from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from dflash_trt.backends.onnxruntime.native.library import Library


def new_session(
    model: ir.Model, folder: Path, threads: int, library: Library | None, quantizes_activations: bool
) -> Any:
    """Start a session on the CPU for a model whose weights are in `folder`."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # it would keep a plan for every shape ever run
    # Each graph has its own workers, which must stop spinning when the next graph starts.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    if library:
        options.register_custom_ops_library(str(library.path))
    if not quantizes_activations:
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder.resolve()))
    return ort.InferenceSession(ir.to_proto(model).SerializeToString(), options, providers=["CPUExecutionProvider"])
