"""Every operator that needs no group: ours, its plain definition, and arguments for both."""

import plait.torch as pt
import torch
from plait.torch._operators import plain, plain_layers
from support import as_variant, make_inputs, make_params

CUSTOM = pt.Variant(iterations=2, eps=1e-2, rms_eps=0.5, post_gain=0.7, post_eps=0.1)
# Large enough that a field which is ignored shows.
OTHER_FIELDS = pt.Variant(
    eps=1e-2,
    rms_eps=0.5,
    comb="sinkhorn_by_target",
    pre_omits_eps=True,
    rms_eps_is_outside=True,
    comb_limit=1.5,
)


def fused(variant):
    return lambda *a: pt.mhc_post_pre(*a[:-1], variant=variant, norm_weight=a[-1])


def cases(lead, n, dim, dtype, variant, other_dtype=torch.float32):
    v = as_variant(variant)
    y, x, post, comb = inputs = make_inputs(lead, n, dim, dtype, v)
    params, weight = make_params(n, dim, v, other_dtype), (torch.rand(dim) + 0.5).to(other_dtype)
    head = [None] * 3 if v.head == "mean" else make_params(n, dim, v, other_dtype, head=True)
    stacked, h = x.movedim(-2, 0), torch.randn(n, n).to(other_dtype)
    return {
        "post_pre": (
            fused(v),
            lambda *a: plain.mhc_post_pre(*a[:-1], v, a[-1]),
            (*inputs, *params, weight),
        ),
        "delayed_post_pre": (
            lambda *a: pt.mhc_delayed_post_pre(*a[:-1], variant=v, norm_weight=a[-1]),
            lambda *a: plain.mhc_delayed_post_pre(*a[:-1], v, a[-1]),
            (y, x, torch.rand_like(post).to(other_dtype), post, comb, *params, weight),
        ),
        "stream_norm": (
            pt.stream_norm,
            plain.stream_norm,
            (x, torch.randn(n, dim).to(other_dtype)),
        ),
        "gated_mix": (pt.gated_mix, plain.gated_mix, (x, 3 * torch.randn_like(x))),
        "pre": (
            lambda *a: pt.mhc_pre(*a, variant=v),
            lambda *a: plain.mhc_pre(*a, v),
            (x, *params),
        ),
        "weights": (
            lambda *a: pt.mhc_weights(*a, variant=v),
            lambda *a: plain.mhc_weights(*a, v),
            (x, *params),
        ),
        "head": (
            lambda *a: pt.mhc_head(*a[:-1], variant=v, norm_weight=a[-1]),
            lambda *a: plain.mhc_head(*a[:-1], v, a[-1]),
            (x, *head, weight),
        ),
        "post": (pt.mhc_post, plain.mhc_post, (y.to(other_dtype), x, post.to(other_dtype), comb)),
        "mix": (pt.mhc_mix, plain.mhc_mix, (x, post.to(other_dtype))),
        "sinkhorn": (
            lambda logits: pt.sinkhorn(logits, variant=CUSTOM if comb is None else v),
            lambda logits: plain.sinkhorn(logits, CUSTOM if comb is None else v),
            (torch.randn(*lead, n, n).to(dtype),),
        ),
        "static_pre": (pt.static_pre, plain.static_pre, (stacked, h[0])),
        "static_post": (pt.static_post, plain.static_post, (stacked.contiguous(), h[0])),
        "static_res": (pt.static_res, plain.static_res, (stacked.contiguous(), h)),
        "rms_norm": (pt.rms_norm, plain.rms_norm, (x, weight)),
        "matmul": (pt.matmul, plain.matmul, (x, params[0][:, :dim].T.to(dtype), params[2].float())),
        "linear": (pt.linear, plain_layers.linear, (x, params[0][:, :dim], params[2])),
    }


NAMES = list(cases([], 2, 2, torch.float32, "glm5"))
