"""A p-value from scores alone."""

from interp_unlearn.stats.permutation import run_permutation_test


def compute_p(scores, subject):
    test = run_permutation_test(scores, subject)
    return test.get_upper_p_value(float(test.z.max()))
