import pytest
import torch

from sgg.utils.device import set_tf32


def get_flags():
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    return matmul.allow_tf32, cudnn.allow_tf32, torch.get_float32_matmul_precision()


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_set_tf32_restores_the_flags(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        expected = get_flags()
        with set_tf32(True, torch.device("cuda")):
            with set_tf32(False, torch.device("cuda")):
                assert get_flags() == (False, False, "highest")
            assert get_flags() == (True, True, "high")
        assert get_flags() == expected
    finally:
        torch.set_float32_matmul_precision("highest")
