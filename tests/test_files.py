from etils import epath

from jaxrl.files import write_atomically


def test_a_file_is_replaced_whole(tmp_path):
    file = epath.Path(tmp_path / "node.txt")
    write_atomically(file, b"http://a:1\n")
    with open(file) as reader:
        write_atomically(file, b"http://b:2\n")
        assert reader.read() == "http://a:1\n"
    assert [path.read_text() for path in tmp_path.iterdir()] == ["http://b:2\n"]
