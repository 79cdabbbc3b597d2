"""`HyperConnection`, in a small network."""

import copy
import io

import plait.torch as pt
import pytest
import torch
import transformers
from support import VARIANTS, assert_same_bits, count_calls
from torch import nn
from torch.utils.checkpoint import checkpoint

DIM = 24


class Network(nn.Module):
    def __init__(self, streams=4, **options):
        super().__init__()
        self.streams = streams
        self.sublayers = nn.ModuleList(
            nn.Sequential(nn.Linear(DIM, DIM), nn.Tanh()) for _ in range(4)
        )
        self.connections = nn.ModuleList(
            pt.HyperConnection(DIM, streams, **options) for _ in self.sublayers
        )

    def run(self, hidden, step=lambda connection, x, sublayer: connection(x, sublayer)):
        x = pt.expand_streams(hidden, self.streams)
        for connection, sublayer in zip(self.connections, self.sublayers, strict=True):
            x = step(connection, x, sublayer)
        return x

    def forward(self, hidden, *step):
        return pt.collapse_streams(self.run(hidden, *step))


def gradients_of(network, call=None, *step):
    hidden = torch.randn(2, 5, DIM, generator=torch.Generator().manual_seed(1)).requires_grad_()
    network.zero_grad()
    (network if call is None else call)(hidden, *step).square().sum().backward()
    return [hidden.grad, *(parameter.grad for parameter in network.parameters())]


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("streams", [1, 4, 16])
@pytest.mark.parametrize("variant", [*VARIANTS, pt.Variant(post_gain=3, post_eps=0.1)])
def test_it_starts_as_a_residual_network(variant, streams, norm):
    network = Network(streams, variant=variant, norm=norm)
    hidden = expected = torch.randn(3, DIM)
    for sublayer in network.sublayers:
        u = nn.functional.rms_norm(expected, [DIM], eps=1e-6) if norm else expected
        expected = expected + sublayer(u)
    torch.testing.assert_close(network(hidden), expected, rtol=1e-4, atol=1e-4)


def test_consecutive_connections_are_fused():
    calls = count_calls(lambda: Network()(torch.randn(3, DIM)))
    assert calls == {"mhc_pre": 1, "mhc_post_pre": 3, "mhc_post": 1, "mhc_head": 1}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_the_streams_come_apart_in_training(variant):
    network, hidden, target = Network(variant=variant), torch.randn(64, DIM), torch.randn(64, DIM)
    assert network.run(hidden).tensor().std(-2).max() < 1e-4
    optimizer = torch.optim.Adam(network.connections.parameters(), lr=0.02)
    losses = []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append((network(hidden) - target).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    assert network.run(hidden).tensor().std(-2).mean() > 0.02


@pytest.mark.slow
def test_checkpointing_and_compiling():
    network = Network(norm=True)
    for connection in network.connections:
        nn.init.normal_(connection.fn)
    expected = gradients_of(network)

    def saving_memory(connection, x, sublayer):
        return checkpoint(connection, x, sublayer, use_reentrant=False)

    def reentrant(connection, x, sublayer):
        return checkpoint(lambda x: connection(x, sublayer).tensor(), x, use_reentrant=True)

    assert_same_bits(gradients_of(network, None, saving_memory), expected)
    torch.compiler.reset()
    for found in (
        gradients_of(network, None, reentrant),
        gradients_of(network, torch.compile(network, fullgraph=True, backend="aot_eager")),
    ):
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_saving_and_copying():
    network, hidden = Network(variant="hy4", norm=True), torch.randn(3, DIM)
    assert list(network.connections[0].state_dict()) == ["fn", "scale", "base", "norm_weight"]
    file = io.BytesIO()
    torch.save(network, file)
    assert b"plait.torch._" not in file.getvalue()
    file.seek(0)
    with torch.device("meta"):
        loaded = Network(variant="hy4", norm=True)
    loaded.load_state_dict(network.state_dict(), assign=True)
    for twin in (loaded, copy.deepcopy(network), torch.load(file, weights_only=False)):
        assert_same_bits(twin(hidden), network(hidden))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: pt.HyperConnection(0), "dim is 0"),
        (lambda: pt.HyperConnection(8, 17), "streams is 17"),
        (lambda: pt.HyperConnection(8, variant="v5"), "variant is 'v5'"),
        (lambda: pt.HyperConnection(8, variant=pt.Variant(post_gain=1)), "post_gain 1"),
        (lambda: pt.HyperConnection(8, norm_eps=0.1), "norm_eps is 0.1"),
        (lambda: pt.HyperConnection(8)(torch.ones(2, 3, 8), torch.sin), r"x has shape \[2, 3, 8\]"),
        (lambda: pt.HyperConnection(8)(torch.ones(4, 8), lambda u: (u,)), "returned a tuple"),
        (lambda: pt.expand_streams(torch.ones(8), 2.0), "streams is 2.0"),
    ],
)
def test_errors(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call()


class Extended(transformers.GPT2Model):
    def __init__(self, config):
        super().__init__(config)
        self.connection = pt.HyperConnection(8, norm=True)
        self.post_init()


class ExtendedAndReset(Extended):
    def _init_weights(self, module):
        super()._init_weights(module)
        if isinstance(module, pt.HyperConnection):
            module.reset_parameters()


@pytest.mark.parametrize("extended", [Extended, ExtendedAndReset])
def test_from_pretrained_initialises_what_the_checkpoint_lacks_and_no_more(extended, tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=4)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    model, hidden = extended.from_pretrained(tmp_path), torch.randn(3, 8)
    new = pt.collapse_streams(model.connection(pt.expand_streams(hidden), torch.tanh))
    expected = hidden + torch.tanh(torch.rms_norm(hidden, [8], eps=1e-6))
    torch.testing.assert_close(new, expected, rtol=1e-4, atol=1e-4)

    for parameter in model.connection.parameters():
        parameter.data.normal_()
    state = {name: value for name, value in model.state_dict().items() if "scale" not in name}
    model.save_pretrained(tmp_path, state_dict=dict(state))
    loaded = extended.from_pretrained(tmp_path).state_dict()
    assert_same_bits(loaded.pop("connection.scale"), torch.full((3,), 0.01))
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
