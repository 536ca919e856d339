import gzip

import pytest

from jaxrl.errors import UserError
from jaxrl.samplers.fleet.listing import Listing


def test_a_pattern_leaves_out_hidden_files_and_folders(tmp_path):
    (tmp_path / "node.txt").write_text('"http://a:1","b:2"')
    (tmp_path / ".node.txt.partial").write_text("http://half:3")
    (tmp_path / "old").mkdir()
    assert Listing((), str(tmp_path / "*"))() == ["http://a:1", "http://b:2"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"Servers:\nhttp://a:1", "node.txt, line 1: 'Servers:'"), (gzip.compress(b"a:1"), "node.txt is not UTF-8")],
    ids=["title", "gzip"],
)
def test_a_bad_list_is_named_with_its_cause(tmp_path, content, message):
    (tmp_path / "node.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        Listing((), str(tmp_path / "*.txt"))
