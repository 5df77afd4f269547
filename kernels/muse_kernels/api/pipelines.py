"""The pipelines as functions of ordinary tensors. Floating and packed inputs may have any strides."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from muse_kernels.api.checks import BF16, E4M3, FP32, require_count, require_hopper, require_tensor, require_weight
from muse_kernels.api.eager import replayed
from muse_kernels.pipelines.fp8_linear.launches import run_rmsnorm_fp8_linear
from muse_kernels.pipelines.gated_conv.launches import run_gated_causal_conv
from muse_kernels.pipelines.int4_experts.launches import run_int4_swiglu_experts
from muse_kernels.pipelines.int4_linear.launches import run_int4_linear_silu
from muse_kernels.pipelines.routed_experts.launches import run_variable_route_experts
from muse_kernels.pipelines.sparse_attention.launches import run_paged_sparse_gqa

Output = TypeVar("Output")
Tensor = torch.Tensor
INT4_GROUP = 32
WIDEST_HEAD = 256


class _WithoutGradient(torch.autograd.Function):
    """A kernel's output would otherwise be a constant to autograd, and its share of a gradient would be lost unseen."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], *arguments: Any) -> Any:
        ctx.function_name = run.__name__.removeprefix("run_")
        return run(*arguments)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise NotImplementedError(f"{ctx.function_name} has no gradient; detach its inputs if it needs none")


def on_device_of(name: str, run: Callable[..., Output], first: Tensor, *rest: Any) -> Output:
    require_hopper(name, first.device)
    with torch.cuda.device(first.get_device()):
        if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in (first, *rest)):
            return _WithoutGradient.apply(run, first, *rest)
        return run(first, *rest)


@functools.lru_cache(maxsize=64)
def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kept, since a call in which torch fills a tensor has no replay. The copy is over before any stream can look."""
    with torch.inference_mode(False):
        return torch.zeros(shape, dtype=dtype, device="cpu").to(device)


def bias_or_zeros(bias: Tensor | None, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> Tensor:
    if bias is None:
        is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        return torch.zeros(shape, dtype=dtype, device=device) if is_capturing else _zeros(shape, dtype, device)
    require_tensor("bias", bias, dtype, shape, device)
    return bias


def _table(name: str, value: Tensor, shape: tuple[int | str, ...], device: torch.device) -> Tensor:
    require_weight(name, value, (torch.int32, torch.int64), shape, device)
    return value.int().contiguous()


def _require_multiple(name: str, value: int, of: int) -> None:
    if value % of:
        raise ValueError(f"{name} must be a multiple of {of}, not {value}")


@replayed
def int4_linear_silu(x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None, group: int) -> Tensor:
    """`silu(x @ W.T + bias)`, where `W[n, k]` is the signed code in `packed` times `scales[n, k // group]`.

    `x [tokens, k]` and `bias [n]` are BF16, and `bias` may be None. `packed [n, k / 2]` is uint8, and
    `scales [n, k / group]` is FP32, both rounded up. `group` is a multiple of 32.
    """
    require_weight("x", x, BF16, ("tokens", "k"))
    require_count("group", group)
    _require_multiple("group", group, INT4_GROUP)
    require_weight("packed", packed, torch.uint8, ("n", -(-x.shape[1] // 2)), x.device)
    require_tensor("scales", scales, FP32, (len(packed), -(-x.shape[1] // group)), x.device)
    bias = bias_or_zeros(bias, BF16, (len(packed),), x.device)
    return on_device_of("x", run_int4_linear_silu, x, packed, scales, bias, group)


@replayed
def rmsnorm_fp8_linear(x: Tensor, gamma: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`rmsnorm(x) * gamma @ weight + bias`, with each row and each column quantised to E4M3 for the product.

    `x [tokens, k]`, `gamma [k]`, `weight [k, n]` and `bias [n]` are BF16, and `bias` may be None.
    """
    require_weight("x", x, BF16, ("tokens", "k"))
    require_tensor("gamma", gamma, BF16, x.shape[1:], x.device)
    require_weight("weight", weight, BF16, (x.shape[1], "n"), x.device)
    bias = bias_or_zeros(bias, BF16, weight.shape[1:], x.device)
    return on_device_of("x", run_rmsnorm_fp8_linear, x, gamma, weight, bias)


@replayed
def gated_causal_conv(
    x: Tensor, taps: Tensor, bias: Tensor | None, gate: Tensor, projection: Tensor, residual: Tensor, lengths: Tensor
) -> Tensor:
    """`(silu(conv(x) + bias) * gate) @ projection + residual`, and zero past each request's length.

    `x [batch, steps, width]`, `gate` of that shape, `taps [width, taps]`, `bias [width]`,
    `projection [width, outputs]` and `residual [batch, steps, outputs]` are BF16, and `bias` may be None.
    `lengths [batch]` is int32 or int64.
    """
    require_weight("x", x, BF16, ("batch", "steps", "width"))
    (batch, steps, width), device = x.shape, x.device
    require_weight("taps", taps, BF16, (width, "taps"), device)
    bias = bias_or_zeros(bias, BF16, (width,), device)
    require_tensor("gate", gate, BF16, x.shape, device)
    require_weight("projection", projection, BF16, (width, "outputs"), device)
    require_tensor("residual", residual, BF16, (batch, steps, projection.shape[1]), device)
    lengths = _table("lengths", lengths, (batch,), device)
    return on_device_of("x", run_gated_causal_conv, x, taps, bias, gate, projection, residual, lengths)


@replayed
def paged_sparse_gqa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    k_scale: Tensor,
    v_scale: Tensor,
    indices: Tensor,
    request: Tensor,
    page_table: Tensor,
    valid: Tensor,
    lengths: Tensor,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention over each query's `indices` into its request's cache, and how many of them took part."""
    require_weight("q", q, BF16, ("queries", "heads", "dim"))
    (queries, heads, dim), device = q.shape, q.device
    if not 16 <= dim <= WIDEST_HEAD:
        raise ValueError(f"q must have heads of 16 to {WIDEST_HEAD} channels, not {dim}")
    require_weight("k", k, (E4M3, torch.uint8), ("pool", "block", "kv_heads", dim), device)
    require_tensor("v", v, (E4M3, torch.uint8), k.shape, device)
    pool, block, kv_heads, _ = k.shape
    _require_multiple("the number of q's heads", heads, kv_heads)
    require_tensor("k_scale", k_scale, FP32, (pool, kv_heads), device)
    require_tensor("v_scale", v_scale, FP32, (pool, kv_heads), device)
    require_tensor("valid", valid, (torch.bool, torch.int32), (queries,), device)
    tables = (
        _table("indices", indices, (queries, "entries"), device),
        _table("request", request, (queries,), device),
        _table("page_table", page_table, ("requests", "pages"), device),
        valid.int().contiguous(),
        _table("lengths", lengths, (len(page_table),), device),
    )
    cache, scale = (k.view(torch.uint8), v.view(torch.uint8), k_scale, v_scale), dim**-0.5 if scale is None else scale
    out, counts = on_device_of("q", run_paged_sparse_gqa, q, *cache, *tables, block, float(scale))
    return out, counts


@replayed
def int4_swiglu_experts(
    tokens: Tensor,
    expert_ids: Tensor,
    route_weights: Tensor,
    *,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    gate_scales: Tensor,
    up_scales: Tensor,
    down_scales: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The experts' weighted sum for each token, and the `offsets` and the stable `order` of the edges by expert."""
    require_weight("tokens", tokens, BF16, ("tokens", "width"))
    (count, width), device = tokens.shape, tokens.device
    _require_multiple("the width of tokens", width, INT4_GROUP)
    expert_ids = _table("expert_ids", expert_ids, (count, "top_k"), device)
    require_tensor("route_weights", route_weights, FP32, expert_ids.shape, device)
    require_weight("gate", gate, torch.uint8, ("experts", "inner", width // 2), device)
    experts, inner, _ = gate.shape
    _require_multiple("the number of gate's rows", inner, INT4_GROUP)
    require_tensor("up", up, torch.uint8, gate.shape, device)
    require_tensor("down", down, torch.uint8, (experts, width, inner // 2), device)
    require_tensor("gate_scales", gate_scales, FP32, (experts, inner, width // INT4_GROUP), device)
    require_tensor("up_scales", up_scales, FP32, gate_scales.shape, device)
    require_tensor("down_scales", down_scales, FP32, (experts, width, inner // INT4_GROUP), device)
    weights = gate, up, down, gate_scales, up_scales, down_scales
    out, offsets, order = on_device_of("tokens", run_int4_swiglu_experts, tokens, expert_ids, route_weights, *weights)
    return out, offsets, order


@replayed
def variable_route_experts(
    tokens: Tensor, token_ids: Tensor, expert_ids: Tensor, edge_weights: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, ...]:
    """`counts`, `offsets`, `sorted_tokens`, `order`, `inverse`, `token_offsets`, and SiLU of each token's sum.

    `tokens [tokens, width]` and `weight [experts, width, outputs]` are BF16. `token_ids` and `expert_ids` are integer
    `[edges]`. `edge_weights [edges]` and `bias [experts, outputs]` are FP32, and `bias` may be None.
    """
    require_weight("tokens", tokens, BF16, ("tokens", "width"))
    token_ids = _table("token_ids", token_ids, ("edges",), device := tokens.device)
    expert_ids = _table("expert_ids", expert_ids, token_ids.shape, device)
    require_tensor("edge_weights", edge_weights, FP32, token_ids.shape, device)
    require_weight("weight", weight, BF16, ("experts", tokens.shape[1], "outputs"), device)
    bias = bias_or_zeros(bias, FP32, weight.shape[::2], device)
    edges = token_ids, expert_ids, edge_weights.contiguous()
    return on_device_of("tokens", run_variable_route_experts, tokens, *edges, weight, bias)
