import shutil
from importlib.metadata import version

import pytest
import torch
from safetensors.torch import load_file, save_file

import interp_unlearn as iu
from helpers.models import BACKENDS, HAS_HOOKED, assert_close
from interp_unlearn.models import checkpoints
from interp_unlearn.models.builders import assign_block_devices
from interp_unlearn.models.devices import select_device
from interp_unlearn.models.matmul import _AsConvolution, _InFloat32

pytestmark = pytest.mark.model


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_checkpoint_with_a_missing_weight_is_refused(save_tiny_model, tmp_path, backend):
    shutil.copytree(save_tiny_model(), tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    save_file(
        {name: value for name, value in weights.items() if "1.mlp.up" not in name}, tmp_path / "model.safetensors"
    )
    with pytest.raises(iu.InputError, match="lacks 1 weights, such as model.layers.1.mlp.up_proj"):
        iu.load_model(tmp_path, backend=backend)


def test_a_checkpoint_without_a_tokenizer_is_refused(save_tiny_model, tmp_path):
    shutil.copytree(save_tiny_model("gpt2"), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("token*"))
    with pytest.raises(iu.InputError, match="tokenizer"):
        iu.load_model(tmp_path)


def test_a_cut_off_weights_file_is_refused(save_tiny_model, tmp_path):
    shutil.copytree(save_tiny_model(), tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:9999])
    with pytest.raises(iu.InputError, match="Cannot load"):
        iu.load_model(tmp_path)


def test_two_devices_ask_for_a_balanced_split_over_the_first_two(save_tiny_model, monkeypatch):
    recorded = {}
    model = checkpoints.AutoModelForCausalLM.from_pretrained(save_tiny_model())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (100 + gpu, 200))
    monkeypatch.setattr(
        checkpoints.AutoModelForCausalLM,
        "from_pretrained",
        lambda name, **options: (recorded.update(options) or model, {"missing_keys": [], "mismatched_keys": []}),
    )
    checkpoints.open_checkpoint(save_tiny_model()).load("float32", select_device(None, 2), 2)
    assert (recorded["device_map"], recorded["max_memory"]) == ("balanced", {0: 100, 1: 101})


@pytest.mark.skipif(not HAS_HOOKED, reason="needs TransformerLens 3")
def test_hooked_blocks_go_where_their_activations_go(save_tiny_model, monkeypatch):
    model = iu.load_model(save_tiny_model("gpt2"), backend="hooked")
    device_indices = {}
    monkeypatch.setattr(torch.nn.Module, "to", lambda part, device: device_indices.update({part: device.index}))
    assign_block_devices(model, torch.device("cuda"), 2)
    parts = (model.embed, model.pos_embed, *model.blocks, model.ln_final, model.unembed)
    assert [device_indices[part] for part in parts] == [0, 0, 0, 0, 1, 1, 1, 1]


@pytest.mark.skipif(HAS_HOOKED, reason="needs TransformerLens 4")
def test_the_hooked_backend_names_the_extra_it_needs(save_tiny_model):
    assert version("transformer-lens").startswith("4.")
    with pytest.raises(iu.InputError, match=r"\[hooked\] extra"):
        iu.load_model(save_tiny_model(), backend="hooked")


@pytest.mark.parametrize(
    "product", [torch.nn.functional.linear, lambda x, weight, bias: torch.addmm(bias, x.flatten(0, 1), weight.T)]
)
def test_the_fast_matrix_product_has_the_plain_ones_values_and_gradients(product):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(*shape, requires_grad=True) for shape in ((3, 20, 8), (5, 8), (5,)))

    def compute_products():
        y = product(x, weight, bias)
        return y, torch.autograd.grad(y.square().sum(), (x, weight, bias))

    with _AsConvolution():
        fast = compute_products()
    plain = compute_products()
    assert_close(fast, plain, atol=1e-3, rtol=1e-4)
    assert fast[0].grad_fn.next_functions[0][0].name() != plain[0].grad_fn.next_functions[0][0].name()


@pytest.mark.parametrize("outputs", [5, 9000])
def test_sixteen_bit_products_in_float32_round_as_the_plain_ones_do(outputs):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(*shape, dtype=torch.bfloat16) for shape in ((20, 64), (outputs, 64), (outputs,)))

    def compute_products():
        linear = torch.nn.functional.linear
        wide = torch.matmul(x.double(), weight.T.double())
        return linear(x, weight, None), linear(x, weight, bias), torch.addmm(bias, x, weight.T), wide

    with _InFloat32(), torch.no_grad():
        fast = compute_products()
    assert_close(fast, compute_products())


def test_weights_that_do_not_fit_the_config_are_refused(save_tiny_model, tmp_path):
    shutil.copytree(save_tiny_model(), tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text().replace("50257", "50300"))
    with pytest.raises(iu.InputError, match="another shape"):
        iu.load_model(tmp_path)
