"""Neural Motifs: Zellers, Yatskar, Thomson and Choi (CVPR 2018)."""
