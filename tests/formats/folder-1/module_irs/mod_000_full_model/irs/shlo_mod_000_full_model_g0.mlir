module {
  func.func @main(%arg0: tensor<32x32xf32>, %arg1: tensor<32x32xf32>) -> (tensor<32x32xf32>, tensor<32x32xf32>) {
    %0 = stablehlo.custom_call @tt.mark_argument(%arg0) {mhlo.frontend_attributes = {ttcore.argument_type = "parameter", ttir.name = "w0"}} : (tensor<32x32xf32>) -> tensor<32x32xf32>
    %c = stablehlo.constant dense<0> : tensor<i32>
    %cst = stablehlo.constant dense<0xFF800000> : tensor<f32>
    %1 = stablehlo.transpose %0, dims = [1, 0] : (tensor<32x32xf32>) -> tensor<32x32xf32>
    %2 = stablehlo.dot_general %arg1, %1, contracting_dims = [1] x [0] : (tensor<32x32xf32>, tensor<32x32xf32>) -> tensor<32x32xf32>
    %3 = stablehlo.iota dim = 0 : tensor<32xi32>
    %4 = stablehlo.broadcast_in_dim %3, dims = [1] : (tensor<32xi32>) -> tensor<32x32xi32>
    %5:2 = "stablehlo.reduce_window"(%2, %4, %cst, %c) <{padding = dense<[[0, 0], [31, 0]]> : tensor<2x2xi64>, window_dimensions = array<i64: 1, 32>}> ({
    ^bb0(%arg2: tensor<f32>, %arg3: tensor<i32>, %arg4: tensor<f32>, %arg5: tensor<i32>):
      %6 = stablehlo.compare GE, %arg2, %arg4 : (tensor<f32>, tensor<f32>) -> tensor<i1>
      %7 = stablehlo.select %6, %arg2, %arg4 : tensor<i1>, tensor<f32>
      %8 = stablehlo.compare EQ, %arg2, %arg4 : (tensor<f32>, tensor<f32>) -> tensor<i1>
      %9 = stablehlo.minimum %arg3, %arg5 : tensor<i32>
      %10 = stablehlo.select %6, %arg3, %arg5 : tensor<i1>, tensor<i32>
      %11 = stablehlo.select %8, %9, %10 : tensor<i1>, tensor<i32>
      stablehlo.return %7, %11 : tensor<f32>, tensor<i32>
    }) : (tensor<32x32xf32>, tensor<32x32xi32>, tensor<f32>, tensor<i32>) -> (tensor<32x32xf32>, tensor<32x32xi32>)
    return %5#0, %2 : tensor<32x32xf32>, tensor<32x32xf32>
  }
}
