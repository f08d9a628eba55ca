"""The page for users of mpi4py, and the two programs that it points to."""

import json
import re
import sys

from launching import ROOT, mpiexec, output_of, run

PAGE = (ROOT / "docs/from_mpi4py.md").read_text()
TABLES, SIDE_BY_SIDE = PAGE.partition("## Porting")[2].split("### Side by side")
EXAMPLES = ROOT / "scripts/examples"


def test_the_pages_calls_match_mpi4pys_on_three_ranks():
    (code,) = re.findall(r"```python\n(.*?)```", SIDE_BY_SIDE, re.S)
    assert output_of(mpiexec(3, "-m", "mpi4py", "-c", code + "print('same')")).count("same") == 3


def test_the_page_names_every_collective():
    code = "from mpi4py import MPI; print(*dir(MPI.Intracomm))"
    pattern = r"(?i)\bi?(?:all|ex)?(?:barrier|bcast|gather|scatter|toall|reduce|scan)\w*"
    names = set(re.findall(pattern, output_of(run([sys.executable, "-c", code]))))
    assert {"Ialltoallw", "exscan", "Reduce_scatter_block_init"} < names
    assert names - set(re.findall(r"\w+", TABLES)) == set()


def test_the_fft_matches_one_process():
    output = output_of(mpiexec(3, "-m", "mpi4py", EXAMPLES / "fft_2d.py"))
    assert float(re.search(r"250 x 301 on 3 ranks: within (\S+)", output)[1]) < 1e-9


def test_the_sample_sort_matches_one_process():
    output = output_of(mpiexec(3, "-m", "mpi4py", EXAMPLES / "sample_sort.py"))
    shares = re.search(r"5103 records in shares of (.*): the order matches", output)[1]
    assert all(1500 < share < 1900 for share in json.loads(shares))
