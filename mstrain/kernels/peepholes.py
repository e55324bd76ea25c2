"""Rewrites of a formula into the operations that are fastest on vectors, so that an op's author need not know them."""

from mstrain.kernels.terms import Formula, Term, rewritten, term


def optimized(formula: Formula) -> Formula:
    """Return the formula with multiply-adds, clamps, and the cheap forms of functions where an operand's range allows."""
    return rewritten(formula, _faster)


def _faster(formula: Formula) -> Formula:
    if not isinstance(formula, Term) or formula.dtype != "float32":
        return formula
    match formula:
        case Term("Where", (Term("Less" | "LessEqual", (x, float(low))), bound, kept)) if bound == low and (
            kept == x or _is_capped(kept, x, low)
        ):
            return term("AtLeast", kept, low)
        case Term("Where", (Term("Greater" | "GreaterEqual", (x, float(high))), bound, kept)) if (bound, kept) == (
            high,
            x,
        ):
            return term("AtMost", x, high)
        case Term("Where", (first, 0.0, Term("Where", (second, 0.0, x)))):
            return term("Where", Term("Or", (first, second), dtype="bool"), 0.0, x)
        case Term("Maximum", (x, float(low)) | (float(low), x)):
            return term("AtLeast", x, low)
        case Term("Minimum", (x, float(high)) | (float(high), x)):
            return term("AtMost", x, high)
        case Term("Exp" | "Expm1" as op, (x,)) if _is_never_positive(x):
            return term(f"{op}OfNonPositive", x)
        case Term("Log1p", (Term("ExpOfNonPositive") as x,)):
            return term("Log1pOfFraction", x)
        case Term("Add", (1.0, Term("Erf", (x,))) | (Term("Erf", (x,)), 1.0)):
            # The exponential is an operand because the slope of erf has the same one.
            return term("OnePlusErf", x, term("ExpOfNonPositive", term("Neg", term("Square", x))))
        case Term("Add", (Term("Mul", (a, b)), addend) | (addend, Term("Mul", (a, b)))):
            return term("MulAdd", a, b, addend)
        case Term("Sub", (Term("Mul", (a, b)), subtracted)):
            return term("MulAdd", a, b, term("Neg", subtracted))
        case Term("Sub", (addend, Term("Mul", (a, b)))):
            return term("MulAdd", term("Neg", a), b, addend)
    return formula


def _is_capped(formula: Formula, x: Formula, low: float) -> bool:
    """Tell whether the formula is `x` with an upper bound of at least `low`."""
    match formula:
        case Term("AtMost", (capped, float(high))):
            return capped == x and high >= low
    return False


def _is_never_positive(formula: Formula) -> bool:
    match formula:
        case Term("Neg", (Term("Abs" | "Square"),)):
            return True
        case Term("AtMost", (_, float(high))):
            return high <= 0
    return False
