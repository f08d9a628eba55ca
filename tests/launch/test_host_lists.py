import pytest

from ringcoll._launch.hosts import Host, parse_host_list, place, read_hostfile


def test_host_files_as_people_type_them(tmp_path):
    path = tmp_path / "hosts"
    path.write_bytes(b"\xef\xbb\xbf# rack 1\r\n\r\n a\tslots = 2 # big\r\nb.example:3\r\n10.0.0.1")
    assert read_hostfile(path) == [Host("a", 2), Host("b.example", 3), Host("10.0.0.1", None)]
    for bad in ("b slots=two", "b 2", "b:-1", "-oProxyCommand=x", "b;c"):
        path.write_text(f"a\n{bad}\n")
        with pytest.raises(ValueError, match=f"line 2: .*{bad}"):
            read_hostfile(path)


def test_placement():
    assert place(parse_host_list("a:2, b:2,c:2"), 3) == {"a": 2, "b": 1}
    assert place(parse_host_list("a:0,b:2"), None) == {"b": 2}
    assert place(parse_host_list("a,b"), 5) == {"a": 3, "b": 2}
    assert place(parse_host_list("a,b:2,a"), None) == {"a": 2, "b": 2}


def test_ranges_of_hosts(tmp_path):
    names = ["host0", "host1", "b", "n08.x", "n09.x", "n10.x", "n12.x"]
    assert [host.name for host in parse_host_list("host[0-1],b, n[08-10, 12].x")] == names
    (path := tmp_path / "hosts").write_text("n[1-2] slots=4\n")
    assert read_hostfile(path) == [Host("n1", 4), Host("n2", 4)]
    for bad in (
        "n[2-1]",
        "n[0-999999999]",
        "n[a-b]",
        "n[1-2",
        "n[]",
        "-o[1-2]",
        "n:0",
        "r[1-999]n[1-999]",
    ):
        with pytest.raises(ValueError, match="the host list"):
            parse_host_list(bad)
