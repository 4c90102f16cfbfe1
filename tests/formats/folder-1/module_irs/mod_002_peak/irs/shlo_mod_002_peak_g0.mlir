module {
  func.func @main(%arg0: tensor<32x32xf32>) -> tensor<32x32xf32> {
    %c = stablehlo.constant dense<0> : tensor<i32>
    %cst = stablehlo.constant dense<0xFF800000> : tensor<f32>
    %0 = stablehlo.iota dim = 0 : tensor<32xi32>
    %1 = stablehlo.broadcast_in_dim %0, dims = [1] : (tensor<32xi32>) -> tensor<32x32xi32>
    %2:2 = "stablehlo.reduce_window"(%arg0, %1, %cst, %c) <{padding = dense<[[0, 0], [31, 0]]> : tensor<2x2xi64>, window_dimensions = array<i64: 1, 32>}> ({
    ^bb0(%arg1: tensor<f32>, %arg2: tensor<i32>, %arg3: tensor<f32>, %arg4: tensor<i32>):
      %3 = stablehlo.compare GE, %arg1, %arg3 : (tensor<f32>, tensor<f32>) -> tensor<i1>
      %4 = stablehlo.select %3, %arg1, %arg3 : tensor<i1>, tensor<f32>
      %5 = stablehlo.compare EQ, %arg1, %arg3 : (tensor<f32>, tensor<f32>) -> tensor<i1>
      %6 = stablehlo.minimum %arg2, %arg4 : tensor<i32>
      %7 = stablehlo.select %3, %arg2, %arg4 : tensor<i1>, tensor<i32>
      %8 = stablehlo.select %5, %6, %7 : tensor<i1>, tensor<i32>
      stablehlo.return %4, %8 : tensor<f32>, tensor<i32>
    }) : (tensor<32x32xf32>, tensor<32x32xi32>, tensor<f32>, tensor<i32>) -> (tensor<32x32xf32>, tensor<32x32xi32>)
    return %2#0 : tensor<32x32xf32>
  }
}
