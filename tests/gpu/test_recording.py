"""The HLO that `benchmarks.gpu` carries to another machine."""

import re
import subprocess
import sys
import textwrap

from benchmarks.gpu import files, launches


def test_each_form_of_a_step_travels_with_all_its_arguments(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "benchmarks.gpu.record_steps", tmp_path]
    subprocess.run([*command, "--only", "tiny-dense"], cwd=pytestconfig.rootpath, check=True)
    forms = files.read(tmp_path / "tiny-dense.xz")
    assert forms.keys() == {"stock", "guard"}
    for (program,) in forms.values():
        entry = program.hlo.partition("\nENTRY")[2]
        assert len(re.findall(r" parameter\(\d+\)", entry)) == len(program.calls[0])
        # Six weights, each with Adam's two moments.
        assert len(program.updated) >= 18


def test_launches_are_counted_through_loops_and_branches():
    hlo = textwrap.dedent(
        """
        %turn (p: f32[]) -> f32[] {
          %p = f32[] parameter(0)
          %product = (f32[2], s8[4]) custom-call(%p), custom_call_target="__cublas$gemm"
          ROOT %sum = f32[] fusion(%p), kind=kLoop, calls=%fused
        }
        %test (p: f32[]) -> pred[] {
          ROOT %less = pred[] fusion(%p), kind=kLoop, calls=%fused
        }
        ENTRY %main (x: f32[]) -> f32[] {
          %a = f32[] while(%x), condition=%test, body=%turn, backend_config={KNOWN}
          %b = f32[] while(%a), condition=%test, body=%turn
          ROOT %c = f32[] conditional(%b, %a, %a), branch_computations={%test, %turn}
        }"""
    ).replace("KNOWN", '"known_trip_count":{"n":"10"}')
    assert launches.count(hlo) == {"launches": 20 + 30 + 2, "library": 21, "open loops": 1}
