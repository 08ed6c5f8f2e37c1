"""`scipy.special` for Tensors. SciPy's array API mode looks its functions up here.

Each function is made at its first use, by `_scipy/namespace.py`, so that `gb.xp` needs no SciPy.
"""

# ruff: noqa: F822 (each name is made when it is first asked for)

import pkgutil

from gradbridge.adapters._contract.types import Function

__all__ = [
    "beta", "betainc", "betaincc", "betainccinv", "betaincinv", "betaln", "cbrt", "dawsn",
    "digamma", "entr", "erf", "erfc", "erfcinv", "erfcx", "erfi", "erfinv", "exp1", "exp2", "expi",
    "expit", "expm1", "gamma", "gammainc", "gammaincc", "gammainccinv", "gammaincinv", "gammaln",
    "gammasgn", "hankel1", "hankel2", "hyp1f1", "hyp2f1", "i0", "i0e", "i1", "i1e", "iv", "ive",
    "j0", "j1", "jv", "k0", "k0e", "k1", "k1e", "kn", "kv", "kve", "log1p", "log_expit", "log_ndtr",
    "log_softmax", "loggamma", "logit", "logsumexp", "ndtr", "ndtri", "polygamma", "psi",
    "rel_entr", "rgamma", "softmax", "stdtr", "wofz", "xlog1py", "xlogy", "y0", "y1", "yn", "yv",
]  # fmt: skip


def __getattr__(name: str) -> Function:
    if name not in __all__:
        raise AttributeError(f"gb.xp.special has no {name}. gb.primitive can add it.")
    # Looked up late, since these functions are built on gb.xp.
    make = pkgutil.resolve_name("gradbridge.autodiff._scipy.namespace:special_function")
    return globals().setdefault(name, make(name))


def __dir__() -> list[str]:
    return __all__
