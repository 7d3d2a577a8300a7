"""From a row, whatever its fields, to a record."""

from nemo_aligner.data.layouts.nemo import responses
from nemo_aligner.data.layouts.reader import Layouts

__all__ = ["Layouts", "responses"]
