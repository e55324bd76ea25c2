"""Rewrites of a formula into the operations that are fastest on vectors, so that an op's author need not know them."""

from dataclasses import replace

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
        case Term("Where", (Term("Greater" | "GreaterEqual", (x, float(high))), cap, y)) if cap == high and y == x:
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
            return _one_plus_erf(x)
        case Term("Sub", (1.0, Term("Erf", (x,)))):
            return _one_plus_erf(term("Neg", x))
        case Term("Mul", (float(gain), Term("OnePlusErf", (*others, 1.0)))):
            return term("OnePlusErf", *others, gain)
        case Term("Neg", (Term("Square", (Term("Mul", (x, float(scale))),)),)):
            return term("Mul", term("Square", x), -(scale**2))
        case Term("Mul", (x, Term("Sign", (same,)))) if x == same:
            return term("Abs", x)
        case Term("Add", (Term("Mul", (a, b)), addend) | (addend, Term("Mul", (a, b)))):
            return term("MulAdd", a, b, addend)
        case Term("Sub", (Term("Mul", (a, b)), subtracted)):
            return term("MulAdd", a, b, term("Neg", subtracted))
        case Term("Sub", (addend, Term("Mul", (a, b)))):
            return term("MulAdd", term("Neg", a), b, addend)
    return formula


def _one_plus_erf(z: Formula) -> Term:
    """The exponential is an operand, so that it is shared with the slope of erf."""
    gaussian = term("ExpOfNonPositive", _faster(term("Neg", term("Square", z))))
    match z:
        case Term("Mul", (x, float(scale))) if scale > 0:
            return term("OnePlusErf", x, gaussian, scale, 1.0)
    return term("OnePlusErf", z, gaussian, 1.0, 1.0)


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
        case Term("AtMost", (_, float(number))) | Term("Mul", (Term("Square"), float(number))):
            return number <= 0
    return False


def without_clamps(formula: Formula) -> Formula:
    """Drop each clamp that cannot change the comparison that reads it: `max(x, 0) <= 0` becomes `x <= 0`."""
    return rewritten(formula, _unclamped)


def _unclamped(formula: Formula) -> Formula:
    match formula:
        case Term("LessEqual" | "GreaterEqual" as op, (Term("AtLeast", (x, float(low))), float(threshold))):
            is_needless = low < threshold or (low == threshold and op == "LessEqual")
        case Term("LessEqual" | "GreaterEqual" as op, (Term("AtMost", (x, float(high))), float(threshold))):
            is_needless = threshold < high or (threshold == high and op == "GreaterEqual")
        case _:
            return formula
    return _unclamped(replace(formula, operands=(x, threshold))) if is_needless else formula
