def get_stablehlo_bytecode(tensors):
    return "module { func.func @main() { return } }"
