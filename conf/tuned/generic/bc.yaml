sparsity: 0.0
