"""Files in the style of tt-xla's collected_irs: one graph, at several stages."""

T = "tensor<32x32xf32>"
TIME = 1770000000000
MODULE = "module @SyncTensorsGraph.9 attributes {mhlo.cross_program_prefetches = [], mhlo.is_dynamic = false}"
LOCATIONS = """\
#loc = loc(unknown)
#loc2 = loc("xla__custom_call")
#loc3 = loc("net.py":7:0)
#loc4 = loc("aten__add"(#loc3))
#loc5 = loc(callsite("aten__second"(#loc3) at #loc3))
"""
# The line of the second op in each.
SECOND_LINE = {"shlo": 6, "shlo_compiler": 6, "vhlo": 4}


def shlo(op):
    marks = 'mhlo.frontend_attributes = {ttcore.argument_type = "parameter", ttir.name = "l__self___bias"}'
    return f"""\
#loc1 = loc("p0.1")
{MODULE} {{
  func.func @main(%arg0: {T} loc("p0.1"), %arg1: {T} loc(#loc1)) -> {T} {{
    %0 = stablehlo.custom_call @tt.mark_argument(%arg1) {{{marks}}} : ({T}) -> {T} loc(#loc2)
    %1 = stablehlo.add %arg0, %0 : {T} loc(#loc4)
    %2 = stablehlo.{op} %1 : {T} loc(#loc5)
    return %2 : {T} loc(#loc)
  }} loc(#loc)
}} loc(#loc)
{LOCATIONS}"""


def shlo_compiler(op):
    def marks(role):
        return (
            f"{{ttcore.argument_type = #ttcore.argument_type<{role}>, "
            f"ttcore.local_shape = #ttcore<local_shape local_shape = {T}>, "
            "ttcore.shard_status = #ttcore.shard_status<unsharded>, "
            "sdy.sharding = #sdy.sharding<@mesh, [{}, {}]>}"
        )

    return f"""\
#loc1 = loc("p0.1")
{MODULE} {{
  sdy.mesh @mesh = <["x"=1, "y"=1]> loc(#loc)
  func.func @main(%arg0: {T} {marks("input")} loc("p0.1"), %arg1: {T} {marks("parameter")}) -> {T} {{
    %0 = stablehlo.add %arg0, %arg1 : {T} loc(#loc4)
    %1 = stablehlo.{op} %0 : {T} loc(#loc5)
    return %1 : {T} loc(#loc)
  }} loc(#loc)
}} loc(#loc)
{LOCATIONS}"""


def vhlo(op):
    kind = "!vhlo.tensor_v1<32x32x!vhlo.f32_v1>"
    lower = " <{lower = #vhlo.bool_v1<false>}>" * (op == "cholesky")
    names = (
        'arg_attrs = #vhlo.array_v1<[]>, res_attrs = #vhlo.array_v1<[]>, sym_visibility = #vhlo.string_v1<"">'
    )
    return f"""\
{MODULE} {{
  vhlo.func_v1 @main(%arg0: {kind} loc("p0.1")) -> ({kind}) {{
    %0 = "vhlo.add_v1"(%arg0, %arg0) : ({kind}, {kind}) -> {kind} loc(#loc4)
    %1 = "vhlo.{op}_v1"(%0){lower} : ({kind}) -> {kind} loc(#loc5)
    "vhlo.return_v1"(%1) : ({kind}) -> () loc(#loc)
  }} {{{names}}} loc(#loc)
}} loc(#loc)
{LOCATIONS}"""


def ttir(op):
    return f"""\
{MODULE} {{
  ttcore.device_module {{
    builtin.module {{
      func.func @main(%arg0: {T}) -> {T} {{
        %0 = "ttir.{op}"(%arg0) : ({T}) -> {T}
        return %0 : {T}
      }}
    }}
  }}
}}
"""


def write_dump(folder, op, stages=(vhlo, shlo, shlo_compiler, ttir), time=TIME):
    """A graph that adds, and then does `op`."""
    (folder / "irs").mkdir(parents=True, exist_ok=True)
    for number, stage in enumerate(stages):
        (folder / f"irs/{stage.__name__}_net_g0_{time + number}.mlir").write_text(stage(op))
