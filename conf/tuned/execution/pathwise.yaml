sparsity: 0.0
horizon: null
