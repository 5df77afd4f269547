"""Ordinary paged attention."""

import re

import pytest
import torch

from muse_kernels import KVCache, PagedAttention, paged_gqa
from muse_kernels.api import checks
from muse_kernels.hopper.memory import MOST_SHARED_BYTES
from support import gqa
from support.interpreted import run_interpreted
from support.sm90 import launches_of

CPU, CHECKS = torch.device("cpu"), ["answers", "uneven_requests", "as_an_operator", "negative_lengths"]
CHECKS += ["drafts", "servers_tensors", "ragged_tokens"]


@pytest.mark.parametrize("check", CHECKS)
def test_under_the_interpreter(check):
    run_interpreted(f"support.gqa:{check}")


@pytest.mark.gpu
@pytest.mark.parametrize("check", CHECKS)
def test_on_the_gpu(check):
    getattr(gqa, check)(torch.device("cuda", 0))


def test_every_option_compiles_for_hopper_without_spills(monkeypatch):
    def launch():
        for arguments, tables, options in list(gqa.steps(CPU))[:5]:
            paged_gqa(*arguments, **tables, **options)

    monkeypatch.setattr(checks, "can_run_on", lambda _: True)
    launches = launches_of(launch)
    assert len(launches) == 5
    for own in launches:
        assert own.registers_and_spills()[1] == 0 and own.compiled.metadata.shared <= MOST_SHARED_BYTES
        assert not own.overwritten_wgmma_operands()


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("q", lambda q: q, "be on a Hopper GPU"),
        ("q", lambda q: q.flatten(2), "have the shape [requests, new tokens, query heads, head_dim]"),
        ("q", lambda q: q[:, :, :3], "have a multiple of the 2 heads"),
        ("q", lambda q: q[..., :48], "have heads of one of the sizes"),
        ("k", lambda k: k.half(), "be torch.bfloat16"),
        ("v", lambda v: v.repeat_interleave(2, 3)[..., ::2], "have contiguous heads"),
        ("cache", tuple, "be a KVCache"),
        ("cache.k", lambda cache: cache._replace(k=cache.k.half()), "be torch.float8_e4m3fn or"),
        ("cache.v", lambda cache: cache._replace(v=cache.v.to(gqa.E4M3)), "be torch.bfloat16"),
        (
            "cache.v",
            lambda cache: cache._replace(v=torch.nn.functional.pad(cache.v, (0, 4))[..., :64]),
            "have each head at a",
        ),
        ("cache.k_scale", lambda cache: cache._replace(k_scale=torch.ones(3)), "have the shape [2]"),
        ("page_table", lambda table: table.repeat_interleave(2, 1)[:, ::2], "have contiguous rows"),
        ("slots", lambda _: None, "be a tensor"),
        ("out", lambda _: torch.empty(1, 1, 4, 64), "be torch.bfloat16"),
        ("most_new", lambda _: 0, "be a whole number"),
        ("lengths", lambda lengths: lengths.long(), "be torch.int32"),
        ("sinks", lambda _: torch.ones(2), "have the shape [4]"),
        ("k_norm", lambda _: torch.ones(128), "have the shape [64]"),
        ("cos_sin", lambda _: torch.ones(9, 128), "have an even number of columns from 2 to 64"),
        ("rope_style", lambda _: "neox", "be one of"),
        ("window", lambda _: -1, "be a whole number"),
        ("scale", lambda _: 0, "be a positive number"),
        ("soft_cap", lambda _: torch.nan, "be a positive number or 0"),
    ],
)
def test_a_wrong_argument_is_named(name, spoil, words):
    arguments, tables = gqa.draw_step(CPU, [5], 1, 4, 2, 64)
    given, key = dict(zip(("q", "k", "v", "cache"), arguments, strict=True)) | tables, name.partition(".")[0]
    with pytest.raises((TypeError, ValueError), match=f"^{re.escape(f'{name} must {words}')}"):
        paged_gqa(**given | {key: spoil(given.get(key))})


def test_a_page_tables_width_compiles_nothing_new(monkeypatch):
    def launch():
        for width in (1, 2, 16, 300_000):
            paged_gqa(*arguments, **tables | {"page_table": torch.zeros(3, width, dtype=torch.int32)})

    monkeypatch.setattr(checks, "can_run_on", lambda _: True)
    arguments, tables = gqa.draw_step(CPU, [0, 1, 0], 2, 2, 2, 32)
    assert len({own.compiled.hash for own in launches_of(launch)}) == 1


def test_muse_sparks_attention_still_needs_the_scales():
    (q, _, _, cache), tables = gqa.draw_step(CPU, [5], 1, 4, 2, 64, gqa.E4M3)
    with pytest.raises(TypeError, match=r"^cache\.v_scale must be a tensor"):
        PagedAttention(q_heads=4, kv_heads=2)(q, KVCache(*cache[:3]), **tables)
