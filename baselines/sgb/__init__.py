"""The relation heads of Scene-Graph-Benchmark.pytorch: Tang et al. (CVPR 2020)."""
