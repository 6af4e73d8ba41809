gamma: 0.99
sparsity: 0.0
