"""nvFuser's option variables, and the variable that takes our token out of them."""

import os

OPTION = "tma_transpose"
OWN_VARIABLE = "TMA_TRANSPOSE_ENABLE"


def listed_options(variable: str) -> list[str]:
    return [token for token in os.environ.get(variable, "").split(",") if token]


def adopt_option() -> bool:
    """Move our token out of NVFUSER_ENABLE, where nvFuser would abort on it. Returns whether it is on."""
    options = listed_options("NVFUSER_ENABLE")
    others = [option for option in options if option.strip() != OPTION]
    if others != options:
        os.environ[OWN_VARIABLE] = "1"
        if others:
            os.environ["NVFUSER_ENABLE"] = ",".join(others)
        else:
            del os.environ["NVFUSER_ENABLE"]
    return os.environ.get(OWN_VARIABLE) == "1"
