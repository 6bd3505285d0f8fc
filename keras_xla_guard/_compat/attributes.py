"""The private op and attribute names by which TensorFlow's runtime reads a function.

It needs no TensorFlow, so that `why` can use it.
"""

ARGUMENT_OP = "_Arg"
MUST_COMPILE = "_XlaMustCompile"
PROPAGATE_CONSTANTS = "_xla_propagate_compile_time_consts"
NO_INLINING, NO_SPECIALIZING = "_noinline", "_nospecialize"
OUTPUT_SHAPES = "_output_shapes"
READ_ONLY_INPUTS = "_read_only_resource_inputs"
COLOCATION = "_class"
COLOCATION_PREFIX = "loc:@"
LOWER_TO_SWITCHES = "_lower_using_switch_merge"
KEEP_FROM_GRAPPLER = "_grappler_do_not_remove"
# These describe the traced graph, and would be wrong in one that is cut from it.
STALE = (COLOCATION, OUTPUT_SHAPES, MUST_COMPILE, "_XlaCompile", "_XlaScope")
# On a backward function: the name of its forward function.
FORWARD_FUNCTION = "forward_function_name"


def is_private(name: str) -> bool:
    """Whether an attribute is a hint to the runtime, and no part of the op's definition."""
    return name.startswith("_")
