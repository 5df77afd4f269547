"""The sizes of open models, as MaxText's configurations of them give them."""

from typing import NamedTuple


class Heads(NamedTuple):
    query: int
    kv: int
    dim: int
    window: int = 0  # of the layers that have one
    has_sinks: bool = False


class Experts(NamedTuple):
    total: int
    inner: int
    top_k: int
    is_gpt_oss: bool = False  # with MXFP4, biases and a clamped SwiGLU


class OpenModel(NamedTuple):
    name: str
    ranks: tuple[int, int]  # the fewer and the more GPUs that it is surveyed on
    hidden: int
    vocabulary: int
    heads: Heads | None  # None for latent attention, which the library lacks
    mlp: int = 0  # the inner width of its dense layers, if it has any
    experts: Experts | None = None


GPT_OSS_HEADS = Heads(64, 8, 64, window=128, has_sinks=True)
MODELS = (
    OpenModel("llama3.1-8b", (1, 4), 4096, 128_256, Heads(32, 8, 128), mlp=14_336),
    OpenModel("llama3.1-70b", (4, 8), 8192, 128_256, Heads(64, 8, 128), mlp=28_672),
    OpenModel("qwen2.5-7b", (1, 4), 3584, 152_064, Heads(28, 4, 128), mlp=18_944),
    OpenModel("qwen3-8b", (1, 4), 4096, 151_936, Heads(32, 8, 128), mlp=12_288),
    OpenModel("qwen3-32b", (1, 8), 5120, 151_936, Heads(64, 8, 128), mlp=25_600),
    OpenModel("gemma3-27b", (1, 4), 5376, 262_144, Heads(32, 16, 128, window=1024), mlp=21_504),
    OpenModel("mixtral-8x7b", (1, 4), 4096, 32_000, Heads(32, 8, 128), experts=Experts(8, 14_336, 2)),
    OpenModel("qwen3-30b-a3b", (1, 4), 2048, 151_936, Heads(32, 4, 128), experts=Experts(128, 768, 8)),
    OpenModel("qwen3-235b-a22b", (4, 8), 4096, 151_936, Heads(64, 4, 128), experts=Experts(128, 1536, 8)),
    OpenModel("qwen3-next-80b", (1, 4), 2048, 151_936, Heads(16, 2, 256), experts=Experts(512, 512, 10)),
    OpenModel("gpt-oss-20b", (1, 4), 2880, 201_088, GPT_OSS_HEADS, experts=Experts(32, 2880, 4, is_gpt_oss=True)),
    OpenModel("gpt-oss-120b", (4, 8), 2880, 201_088, GPT_OSS_HEADS, experts=Experts(128, 2880, 4, is_gpt_oss=True)),
    OpenModel("deepseek-v3", (8, 8), 7168, 129_280, None, mlp=18_432, experts=Experts(256, 2048, 8)),
    OpenModel("kimi-k2", (8, 8), 7168, 163_840, None, mlp=18_432, experts=Experts(384, 2048, 8)),
)


class Int4Scheme(NamedTuple):
    group: int
    has_zero_points: bool


# Kimi K2 was trained for the first. AWQ makes the second by default, and GPTQ the third.
INT4_SCHEMES = {
    "kimi-k2": Int4Scheme(32, has_zero_points=False),
    "qwen3-30b-a3b": Int4Scheme(128, has_zero_points=True),
    "qwen3-235b-a22b": Int4Scheme(128, has_zero_points=False),
}
