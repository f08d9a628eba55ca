import pytest

from ringcoll._launch.hosts import Host, parse_host_list, place, read_hostfile


def test_host_files_as_people_type_them(tmp_path):
    path = tmp_path / "hosts"
    path.write_bytes(b"\xef\xbb\xbf# rack 1\r\n\r\n a\tslots = 2 # big\r\nb.example:3\r\n10.0.0.1")
    assert read_hostfile(path) == [Host("a", 2), Host("b.example", 3), Host("10.0.0.1", None)]
    for bad in ("b slots=two", "b 2", "b:0", "-oProxyCommand=x", "b;c"):
        path.write_text(f"a\n{bad}\n")
        with pytest.raises(ValueError, match=f"line 2: .*{bad}"):
            read_hostfile(path)


def test_placement():
    assert place(parse_host_list("a:2, b:2,c:2"), 3) == {"a": 2, "b": 1}
    assert place(parse_host_list("a,b"), 5) == {"a": 3, "b": 2}
    assert place(parse_host_list("a,b:2,a"), None) == {"a": 2, "b": 2}
