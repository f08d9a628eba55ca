"""Checks a public function's docstring, and runs its example."""

import doctest
import inspect
import re


def check_docstring(function, **names):
    text = inspect.getdoc(function)
    sections = dict(re.findall(r"^(\w+)\n-+\n(.*?)(?=^\w+\n-+$|\Z)", text, re.M | re.S))
    listed = re.findall(r"^(\S[^:\n]*)", sections["Parameters"], re.M)
    described = [name.strip(" *") for line in listed for name in line.split(",")]
    assert sorted(described) == sorted(inspect.signature(function).parameters)
    assert "Error" in sections["Raises"]
    test = doctest.DocTestParser().get_doctest(sections["Examples"], names, "example", None, 0)
    failed, tried = doctest.DocTestRunner(verbose=False).run(test)
    assert tried and not failed
