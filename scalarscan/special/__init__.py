"""Special functions written with scalarscan's loops, differentiable in every argument."""

from scalarscan.special.bessel import iv, ive, kv, kve, log_iv, log_kv
from scalarscan.special.beta import betainc, betaincc, log_betainc, log_betaincc
from scalarscan.special.gamma import gammainc, gammaincc, log_gammainc, log_gammaincc
from scalarscan.special.hypergeometric import hyp2f1
from scalarscan.special.normal import log_ndtr, owens_t
from scalarscan.special.normalizer import logsumexp
from scalarscan.special.quantiles import betaincinv, gammainccinv, gammaincinv
from scalarscan.special.shares import log_softmax, softmax

__all__ = [
    "betainc",
    "betaincc",
    "betaincinv",
    "gammainc",
    "gammaincc",
    "gammainccinv",
    "gammaincinv",
    "hyp2f1",
    "iv",
    "ive",
    "kv",
    "kve",
    "log_betainc",
    "log_betaincc",
    "log_gammainc",
    "log_gammaincc",
    "log_iv",
    "log_kv",
    "log_ndtr",
    "log_softmax",
    "logsumexp",
    "owens_t",
    "softmax",
]
