"""Products and whole models give the same bits on 1, 2, 4 and 8 ranks."""

import copy
import itertools
import shutil
import traceback

import peft
import plait
import plait.torch as pt
import pytest
import torch
import transformers
from folders import FORMATS as STORED_FORMATS
from folders import edit, quantise
from launching import local_ranks
from models import decode, tiny_llama, tiny_model
from plait.cli.bench import checkpoint
from quantised import FORMATS, make_weight
from support import assert_same_bits
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.slow


def on_ranks(size, check):
    def rank(group):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        try:
            check(group)
        except BaseException:
            return traceback.format_exc()
        return ""

    failures = set(local_ranks(size, rank, 120)) - {""}
    assert not failures, "\n".join(map(str, failures))


def compare(got, expected, group):
    """Other numbers of ranks are only right."""
    if 8 % group.size == 0:
        assert_same_bits(got, expected)
    else:
        assert_close(got, expected, rtol=0.02, atol=0.02 if got.element_size() == 2 else 1e-4)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_linear(size):
    def check(group):
        cases = itertools.product(FORMATS, (0, 70, 1376), (1, 21))
        for number, (name, k, rows) in enumerate(cases):
            weight, own = make_weight(name, (200, k)), group.columns(k)
            x, bias = (
                torch.randn(rows, k).to((torch.bfloat16, torch.float32)[number % 3 == 0]),
                torch.randn(200),
            )
            expected = pt.linear(x, weight.codes, bias, **weight.options)
            packed, width = 1 + (name == "fp4"), (weight.block or (1, 1))[1]
            codes = weight.codes[:, own.start // packed : own.stop // packed]
            scales = weight.block and weight.scales[:, own.start // width : -(-own.stop // width)]
            options = {
                "bias": bias,
                "scales": scales,
                "block": weight.block,
                "part": (own.start, k),
                "plan": plait.Plan(16, 72),
            }
            compare(pt.linear_all_reduce(x[:, own], codes, group, **options), expected, group)
            got = pt.linear_reduce_scatter(x[:, own], codes, group, **options)
            compare(got, expected[group.share(rows)], group)

    on_ranks(size, check)


def test_gradients_of_the_fused_linears():
    def check(group):
        weight, own = make_weight("fp8", (9, 192)), group.columns(192)
        x, bias = torch.randn(5, 192, requires_grad=True), torch.randn(9, requires_grad=True)
        expected = torch.autograd.grad(
            pt.linear(x, weight.codes, bias, **weight.options).square().sum(), (x, bias)
        )
        options = {
            "bias": bias,
            "scales": weight.scales[:, : 1 + group.rank],
            "block": (128, 128),
            "part": (own.start, 192),
        }
        for fused in (pt.linear_all_reduce, pt.linear_reduce_scatter):
            compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
            for function, dtype in (
                (fused, torch.float32),
                (fused, torch.float64),
                (compiled, torch.float32),
            ):
                result = function(x[:, own].to(dtype), weight.codes[:, own], group, **options)
                got = torch.autograd.grad(result.square().sum(), (x, bias))
                assert_close((got[0][:, own], got[1]), (expected[0][:, own], expected[1]))
        with pytest.raises(ValueError, match=r"part is \(8, 192\)"):
            pt.linear_all_reduce(
                x[:, own], weight.codes[:, own], group, **options | {"part": (8, 192)}
            )
        with pytest.raises(ValueError, match="block is missing"):
            pt.linear(x[:, own], weight.codes[:, own], **options | {"block": None})
        for slices in (3, 1, 128):
            with pytest.raises(ValueError, match=f"slices is {slices}; expected a power of two"):
                pt.matmul_all_reduce(x, x.T, group, slices=slices)

    on_ranks(2, check)


@pytest.mark.parametrize("size", [2, 3, 4, 8])
def test_the_parallel_layers(size):
    def run(group, sequence_parallel):
        torch.manual_seed(0)
        for rows, inner, dtype in itertools.product(
            (1, 50), (24, 8 * 601), (torch.float32, torch.bfloat16)
        ):
            options = {"group": group, "sequence_parallel": sequence_parallel}
            up = pt.ColumnParallelLinear(nn.Linear(40, inner, dtype=dtype), **options)
            down = pt.RowParallelLinear(nn.Linear(inner, 300, dtype=dtype), **options)
            x = torch.randn(rows, 40).to(dtype)
            yield down(up(x[group.share(rows)], rows) if sequence_parallel else up(x)).detach()

    def check(group):
        for sequence_parallel in (False, True):
            for got, whole in zip(run(group, sequence_parallel), expected, strict=True):
                compare(got, whole[group.share(len(whole))] if sequence_parallel else whole, group)

    with plait.Group.from_name(f"alone-{id(size)}-{id(check)}", 0, 1) as alone:
        expected = list(run(alone, False))
    on_ranks(size, check)


V4 = {
    "vocab_size": 8192,
    "hidden_size": 128,
    "num_attention_heads": 8,
    "head_dim": 64,
    "q_lora_rank": 64,
    "o_groups": 8,
    "o_lora_rank": 32,
    "moe_intermediate_size": 288,
    "n_routed_experts": 5,
    "num_experts_per_tok": 3,
    "index_n_heads": 2,
    "index_head_dim": 32,
    "sliding_window": 8,
    "initializer_range": 0.1,
}


def write_model(name, folder):
    torch.manual_seed(0)
    if name == "published":
        checkpoint.write(folder, **V4)
    elif name == "saved again":  # with its experts stacked
        checkpoint.write(folder, **V4)
        pt.from_pretrained(folder).save_pretrained(folder, save_original_format=False)
    elif name.islower():
        tiny_model(name, moe_intermediate_size=64).save_pretrained(folder)
    else:
        sizes = {
            "num_attention_heads": 8,
            "head_dim": 32,
            "intermediate_size": 300,
            "vocab_size": 16384,
        }
        sizes |= {"attention_bias": True, "moe_intermediate_size": 256, "num_experts_per_tok": 2}
        tiny_llama(name, **sizes, tie_word_embeddings=name == "Llama").bfloat16().save_pretrained(
            folder
        )


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("published", (2, 3, 4, 8)),
        ("saved again", (4,)),
        ("Llama", (2, 3, 8)),
        ("Qwen3Moe", (4,)),
        ("hy4", (2,)),
        ("glm5", (2,)),
    ],
)
def test_a_whole_model(name, sizes, tmp_path):
    write_model(name, tmp_path)
    ids = torch.randint(3, 96, (2, 39))

    def run(model):
        with torch.no_grad():
            states = model(ids, output_hidden_states=True).hidden_states[1]
            return model(ids).logits, decode(model, ids[:1], 37), states

    whole = pt.from_pretrained(tmp_path)
    expected, weights = run(whole), sum(each.nbytes for each in whole.parameters())

    def check(group):
        model = pt.from_pretrained(tmp_path, group=group)
        assert sum(each.nbytes for each in model.parameters()) < weights
        for got, each in zip(run(model), expected, strict=True):
            if group.size == 3:  # a rounding may send a token to another expert
                assert (got - each).abs().median() < 0.02
            else:
                assert_same_bits(got, each)

    for size in sizes:
        on_ranks(size, check)


def test_a_split_model_as_people_use_it(tmp_path):
    write_model("Llama", tmp_path)
    ids, options = torch.tensor([[5, 6, 7]]), {"max_new_tokens": 4, "num_beams": 2}
    expected = pt.from_pretrained(tmp_path).generate(ids, **options)

    def check(group):
        with pytest.raises(ValueError, match=["failed on rank 1", "path is"][group.rank]):
            pt.from_pretrained([tmp_path, tmp_path / "none"][group.rank], group=group)
        with pytest.raises(ValueError, match=r"the ranks disagree.*float16"):
            pt.from_pretrained(tmp_path, group=group, dtype=["float32", "float16"][group.rank])
        model = pt.from_pretrained(tmp_path, group=group)
        assert torch.equal(model.generate(ids, **options, cache_implementation="static"), expected)
        logits = model(ids).logits
        assert_same_bits(copy.deepcopy(model)(ids).logits, logits)
        assert_same_bits(torch.compile(model, backend="eager")(ids).logits, logits)
        with pytest.raises(ValueError, match="give every rank the same seed"):
            model(ids + group.rank)
        with pytest.raises(RuntimeError, match="would take one rank's share"):
            model.save_pretrained(tmp_path / str(group.rank))
        with pytest.raises(ValueError, match="takes no adapter"):
            peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["o_proj"]))
        assert_close(pt.unpatch(model)(ids).logits, logits, rtol=0, atol=0.1)
        with pytest.raises(RuntimeError, match="has no gradients"):
            model.requires_grad_()(ids)

    on_ranks(2, check)


def test_ranks_that_differ_are_refused_by_name(tmp_path):
    tiny_llama("Llama", head_dim=32).save_pretrained(first := tmp_path / "first")
    copied, edited = (shutil.copytree(first, tmp_path / name) for name in ("copied", "edited"))
    edit(edited, lambda stored: stored["model.layers.1.mlp.up_proj.weight"][40, 7].add_(1))
    ids = torch.arange(5, 13)[None]

    def check(group):
        def refused(message):
            return pytest.raises(ValueError, match=f"the ranks disagree.*{message}")

        for name, values in {
            "rms_norm_eps": (1e-6, 1e-5),
            "attn_implementation": ("eager", "sdpa"),
            "generation_config": (None, transformers.GenerationConfig(eos_token_id=9)),
        }.items():
            with refused(name):
                pt.from_pretrained(first, group=group, **{name: values[group.rank]})
        with refused(r"layers\.1\.mlp\.up_proj\.weight"):
            pt.from_pretrained([first, edited][group.rank], group=group)
        model = pt.from_pretrained([first, copied][group.rank], group=group)
        with refused("attention_mask"):
            model(ids, attention_mask=(ids > 4 + group.rank).long())
        with refused("position_ids"):
            model(ids, position_ids=ids + group.rank)
        with refused("inputs_embeds"):
            model.model(inputs_embeds=torch.full((1, 3, 64), float(group.rank)))
        caches = [model(ids[:, :length]).past_key_values for length in (3, 4)]
        with refused("a cache of"):
            model(ids, past_key_values=caches[group.rank])
        torch.manual_seed(group.rank)
        with refused("the result.*same seed"):
            model.generate(ids.repeat(8, 1), do_sample=True, max_new_tokens=1)
        with refused(""):
            model.generate(ids, min_new_tokens=1 + group.rank, max_new_tokens=1 + group.rank)
        assert model.generate(ids, min_new_tokens=2, max_new_tokens=2).shape == (1, 10)

    on_ranks(2, check)


@pytest.mark.parametrize("name", ["published", "AutoFP8", "fp64 blocks of 96"])
def test_a_split_quantised_model_gives_whole_attention_maps(name, tmp_path):
    if name == "published":
        checkpoint.write(tmp_path / "narrow", **V4 | {"vocab_size": 96})
    else:
        sizes = {"head_dim": 64, "moe_intermediate_size": 160}
        tiny_llama("Qwen3Moe", **sizes).save_pretrained(tmp_path / "wide")
        quantise(tmp_path / "wide", tmp_path / "narrow", STORED_FORMATS[name])

    @torch.no_grad()
    def run(group):
        options = {"group": group, "attn_implementation": "eager", "dtype": "float32"}
        model, ids = pt.from_pretrained(tmp_path / "narrow", **options), torch.arange(5, 25)[None]
        return model(ids).logits, model(ids, output_attentions=True).attentions

    def check(group):
        logits, maps = run(group)
        assert_same_bits(logits, expected[0])
        assert len(maps) == 2
        assert_close(maps, expected[1])

    expected = run(None)
    on_ranks(2, check)
