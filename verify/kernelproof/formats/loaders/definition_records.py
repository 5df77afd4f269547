"""SOL-ExecBench's and FlashInfer-Bench's files, as far as judging reads them. The first grew out of the second."""

from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, StrictInt, model_validator

from kernelproof.records.base import NonNegative, Record

Size = Annotated[int, Field(ge=0)]
DType = Literal[
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float4_e2m1",
    "float4_e2m1fn_x2",
    "int64",
    "int32",
    "int16",
    "int8",
    "bool",
]


class ConstantAxis(Record):
    type: Literal["const"]
    value: Size


class VariableAxis(Record):
    type: Literal["var"]


class DerivedAxis(Record):
    type: Literal["expr"]
    expression: str


class TensorForm(Record):
    shape: list[str] | None  # of axes' names and of numbers; None for a Python scalar
    dtype: DType
    description: str | None = None


class Definition(Record):
    name: str
    op_type: str | None = None
    description: str | None = None
    axes: dict[str, Annotated[ConstantAxis | VariableAxis | DerivedAxis, Field(discriminator="type")]]
    inputs: dict[str, TensorForm]
    outputs: Annotated[dict[str, TensorForm], Field(min_length=1)]
    reference: str  # Python that defines `run`
    custom_inputs_entrypoint: str | None = None  # a function of that Python

    @model_validator(mode="after")
    def _shapes_name_its_axes(self) -> Self:
        for name, form in (self.inputs | self.outputs).items():
            for axis in form.shape or ():
                if not axis.isdecimal() and axis not in self.axes:
                    raise ValueError(f"the shape of `{name}` has the axis `{axis}`, which `axes` lacks")
        return self


class DrawnInput(Record):
    type: Literal["random", "custom"]


class ScalarInput(Record):
    type: Literal["scalar"]
    value: StrictBool | StrictInt | float


class StoredInput(Record):
    type: Literal["safetensors"]
    path: str
    tensor_key: str


class StatedTolerance(Record):
    """Only SOL-ExecBench has it, and these are its defaults."""

    max_atol: NonNegative = 1e-2
    max_rtol: NonNegative = 1e-2
    required_matched_ratio: Annotated[float, Field(ge=0, le=1)] = 0.99
    max_error_cap: NonNegative | None = None
    allow_negative_inf: bool = False


class Workload(Record):
    axes: dict[str, Size]
    inputs: dict[str, Annotated[DrawnInput | ScalarInput | StoredInput, Field(discriminator="type")]]
    tolerance: StatedTolerance = StatedTolerance()


class SourceFile(Record):
    path: str
    content: str


class BuildSpec(Record):
    entry_point: str  # "file::function"
    destination_passing_style: bool = True


class SolutionRecord(Record):
    definition: str
    spec: BuildSpec
    sources: list[SourceFile]
