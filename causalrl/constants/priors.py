"""Priors, and the evidence that a term needs, under the file that each is for.

docs/method.md gives the model to which they belong. A change to one changes results.
"""

# mechanisms/regression/form.py

STAY_PRIOR_SCALE = 3.0
"""The prior SD of the probit of a state's keeping exactly its last value, under an action."""

# mechanisms/regression/terms.py

TYPICAL_MAIN_WEIGHT = 0.3
"""The expected size of a plain effect in a default regression, in SDs of the node."""

TYPICAL_INTERACTION_WEIGHT = 0.15
"""The expected size of an interaction in a default regression, in SDs of the node."""

TYPICAL_BLOCK_WEIGHT = 0.1
"""The expected size of one of the many weights of a curve, a warp, a network or the past."""

# mechanisms/selection/candidates.py

INTERCEPT_PRIOR_SCALE = 3.0
"""The prior SD of a default regression's intercept, in SDs of the node, and of its log scale's."""

NEWNESS_PRIOR_SCALE = 0.15
"""The prior SD of how a node's mean, and each group's, differs while the history is new."""

PLAIN_TERM_THRESHOLD = 0.5
"""The log Bayes factor that a group's or a parent's plain effect needs, before multiplicity."""

OTHER_TERM_THRESHOLD = 2.0
"""The log Bayes factor that any other term of a default regression needs, before multiplicity."""

MEMORY_THRESHOLD = 3.0
"""The log Bayes factor that a node's first block of the past needs, before multiplicity."""

# mechanisms/selection/evidence.py

SLIGHT_EFFECT_SHARE = 0.05
"""The size of an effect that is all but absent, as a share of a typical one."""

# mechanisms/selection/forward.py

OCCAM_WINDOW = 2.5
"""How far short of its log Bayes factor an attribute's term may fall, and be averaged over."""

ANCHOR_PRIOR_SCALE = 1.0
"""The prior SD of a gap between groups, or an action's effect on the reward, in the node's SDs."""

# inference/copula/correlation.py

TYPICAL_CORRELATION_GAP = 0.2
"""The expected difference between groups in a correlation's Fisher transform, if there is one."""

# inference/effects/averaging.py

FEW_MANY_ODDS = (2, 1)
"""The odds that an attribute has few effects on a node, to many."""

MAIN_EFFECT_INCLUSION = (0.95, 0.98)
"""The probability that an attribute's plainest effect is not zero, if it has few or many."""

OTHER_EFFECT_INCLUSION = (0.1, 0.8)
"""The probability that any other effect of an attribute is not zero, if it has few or many."""

LONE_GROUP_ODDS = 0.5
"""The odds that one of three or more groups stands apart from the rest."""

LONE_GROUP_SCALES = ((1, 0), (3, 0), (3, 0.3))
"""The equally likely slabs if a group stands apart: its scale and the others', as multiples of
the effect's typical size."""

# qlearning/censoring.py

CENSORING_PRIOR_VARIANCE = 0.1
"""Of each standardised slope in the logistic model of being recorded, before it is adapted."""

# qlearning/ridge.py

TYPICAL_Q_EFFECTS = 0.1, 0.1, 0.02, 0.02
"""An action's effect on Q by a constant, linear, spline and product term, in SDs of the noise."""

FIRST_Q_PENALTIES = 1e-6, 1, 30, 30, 1, 1, 30, 30
"""The Q function's ridge penalties before tuning: on its constant, linear, spline and product terms
in the part that actions share, and then in the parts in which they differ. The first stays."""

# evaluation/exceptions.py

MAX_POOLED_EXCEPTION_DRAWS = 0.5
"""The largest share of the draws in which all groups have one rate of exceptions."""

POOLED_EXCEPTION_DRAWS_PER_P = 4
"""The share of the draws in which all groups have one rate of exceptions, over the p-value of
that. At p = 0.05 it is a fifth of them, so that the interval's lower end shows no gap."""

# evaluation/resampling.py

MIN_BOOTSTRAP_CONCENTRATION = 0.05
"""The least Dirichlet parameter of the Bayesian bootstrap, however few the sites are."""

# training/optimism.py

OPTIMISM_RELATIVE_SD = 0.5
"""The SD of the true optimism about its estimate, as a share of it. One sample cannot show that.
At this size, the lower end for the best of several equal actions is too high in about 5%."""

# api/scm.py

DEFAULT_HIDDEN_LAYERS = (32, 16)
"""The sizes of the hidden layers of a default mechanism's network, unless the user gives them."""

# model/weights.py

WEIGHT_PRIOR_SCALE = 1.0
"""The scale of the prior on each weight of a module, which suits inputs of about unit size."""

PARAM_PRIOR_SCALE = 10.0
"""The scale of the prior on any other `pyro.param`, on its unconstrained scale."""

WEIGHT_PRIOR_TAILS = 3.0
"""The degrees of freedom of those two priors, which are Student's t."""

# mechanisms/binding.py

DROPOUT_PRIOR_SCALE = 5.0
"""The SD of the prior on each log odds of the default mechanism of dropout."""
