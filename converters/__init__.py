"""Fit checkpoints to models, and convert them between formats and layouts."""

from converters.fitting import MismatchError, Report, apply_rules, load_into, suggest_rules
from converters.formats import Conversion, convert
from converters.pipelines import load_pipeline, read_pipeline, single_file_to_folder
from flowcompat.serialization.diagnosis import OLD_ATTENTION_NAMES
from flowcompat.serialization.rules import AddPrefix, DropSegment, Rename, Reshape, Rule, Select, StripPrefix, Transpose

__all__ = [
    "OLD_ATTENTION_NAMES",
    "AddPrefix",
    "Conversion",
    "DropSegment",
    "MismatchError",
    "Rename",
    "Report",
    "Reshape",
    "Rule",
    "Select",
    "StripPrefix",
    "Transpose",
    "apply_rules",
    "convert",
    "load_into",
    "load_pipeline",
    "read_pipeline",
    "single_file_to_folder",
    "suggest_rules",
]
