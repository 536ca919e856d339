from unittest.mock import Mock

import pytest
from huggingface_hub.errors import GatedRepoError

from jaxrl.errors import UserError
from jaxrl.models.checkpoints import files


def test_a_gated_model_is_not_reported_as_missing(monkeypatch):
    monkeypatch.setattr(files, "snapshot_download", Mock(side_effect=GatedRepoError("403", response=Mock(headers={}))))
    with pytest.raises(UserError, match=r"is gated.*HF_TOKEN"):
        files.small_files("someone/gated")
