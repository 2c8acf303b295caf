"""The limits of checks, tests and refusals, under the file that each is for.

They decide verdicts, warnings and errors. The largest inputs that are accepted are here too, and
in `data/limits.py`.
"""

MIN_CHECKED_PEOPLE = 10
"""The fewest people on whom a check passes judgement."""

# data/ingest/checks.py

RARE_ACTION_COUNT = 5
"""Reading warns that a group rarely got an action only if it did so fewer times than this."""

RARE_ACTION_SHARE = 0.05
"""Reading warns that a group rarely got an action only if it is below this share of its actions."""

# data/ingest/design/decisions.py

FEWEST_KEEPING_ARM = 20
"""So many people must have kept their action, for reading to take it as the arm of a trial."""

CALENDAR_PAUSE_LEVEL = 1e-4
"""The level, over all calendar times, of the test that a time with no action is a pause."""

LEAST_BLANK_RATE = 0.1
"""The test for a pause in the decisions assumes that at least this share of actions is blank."""

# data/ingest/design/rewards.py

COPIED_REWARD_RATIO = 50
"""A reward that varies within people so many times less often than by chance may be one outcome
that was copied onto their rows."""

FIXED_PAYOFF_LEVEL = 1e-4
"""The level of the test that a level of the terminal column fixes the reward."""

CLOSING_REWARD_LEVEL = 1e-3
"""The level of the binomial test that last rows with a reward lack an action more often than
other rows do."""

# data/ingest/design/stages.py

TELLING_COUNT = 8
"""So many of something must have been expected in a table, for finding none to mean that the
study's design has none. A Poisson count with this mean is 0 once in 3,000 times."""

STRAY_CELL_SHARE = 0.1
"""Cells of a table that are so much rarer than expected may be strays, and not the design."""

NEARLY_ALL_ROWS = 0.9
"""The share of a table's rows that must show a pattern, for it to be how the table was written."""

# data/ingest/design/survival.py

MOST_STEPS_BY_DEFAULT = 200
"""The longest follow-up, in steps, that is read from one row each with no step given. More would
be slow, and tell no more."""

# data/ingest/infer.py

FREE_TEXT_LABELS = 20
"""A state or covariate with more labels than this is free text, unless most of them repeat."""

# data/ingest/row_checks.py

STRAY_JUMP_STEPS = 50
"""A time that follows so many steps at which nobody was seen may be a stray value."""

# data/ingest/row_order.py

FOLLOWED_PEOPLE_SHARE = 0.1
"""In a table with no time, this share of people must have different rows, for those to be steps."""

FEWEST_ORDERED_GAPS = 20
"""A column with no role needs so many gaps between people's rows, to be taken for their time."""

MOST_REPEATED_TIMES = 0.02
"""A column with no role is no time if a larger share of rows repeats a value within a person."""

# data/ingest/suspects.py

FEW_DISTINCT_LABELS = 12
"""A column with more distinct values than this may be a measurement or an id, and not labels."""

MOST_ACTION_CODES = 25
"""Up to so many actions that are numbered from 0 or 1 are taken for labels, and not for doses."""

COMPARED_QUANTILES = 0.1, 0.5, 0.9
"""The quantiles at which a numeric attribute is compared, unless the user gives values."""

UNCOMPARED_SHARE_LIMIT = 0.02
"""By how much more the decisions may differ from the real world's than between compared values."""

DOSE_MARGIN_SDS = 0.2
"""The default margin is a round number within so many SDs of the recorded doses: what Cohen (1988)
calls a small effect."""

MIN_HURDLE_ROWS = 10
"""The logged care has mass on "no dose", or on "the same as last time", if so many records do."""

HEAPED_SHARE = 0.75
"""Values are heaped on a round step if this share of them are multiples of it."""

JUMP_ERRORS = 3.5
"""A jump along a numeric attribute is offered as a term if it is so many standard errors large."""

MAX_NOMINAL_DOSES = 8
"""The logged care chooses among up to so many recorded doses as it does among labels."""

LISTED_DOSE_SHARE = 0.95
"""If a few doses make up this share of the records, they are the candidates."""

SLIP_GAP_RATIOS = (20, 1_000, 10_000)
"""Values are refused as slips beyond a gap of so many times the spread of the rest: for a few
cells, for up to 1% of them, and for more."""

MIN_SPREAD_CELLS = 10
"""That spread must rest on so many cells, or on as many as lie beyond the gap."""

# model/admissible.py

MIN_REFUSED_STRAYS = 5
"""New data are not refused for fewer values than this outside a node's fitted family."""

MIN_REFUSED_STRAY_SHARE = 0.05
"""New data are not refused for a smaller share of a node's values outside its fitted family."""

# mechanisms/default_graph.py

MAX_ENDING_REWARDS = 4
"""A reward with more values than this at the endings is an amount, and not the kind of ending."""

MIN_ROWS_FOR_ENDING_EDGE = 6
"""The rewards needed, with an ending and without, to see whether an ending moves the reward."""

# mechanisms/regression/family.py

MAX_ORDINAL_GRADES = 11
"""The most values of a numeric column that is read as ordinal: those of a 0 to 10 rating."""

MAX_TYPICAL_COUNT = 20
"""With a median above this, whole numbers are read as a rounded measure rather than a count."""

MAX_MARKS_PER_SD = 20
"""With more marks than this to an SD, a column's rounding hardly matters, and is not modelled."""

# mechanisms/selection/changes.py

MIN_DIRECTED_ROWS = 10
"""The fewest rows after an action from which it may be taken to fix a state's direction."""

MAX_SLIP_SHARE = 0.02
"""The largest share of moves against a direction that an action is still taken to fix."""

DIRECTION_TEST_LEVEL = 0.05
"""The level of the test that fewer values went against a direction than a regression expects."""

# mechanisms/selection/choice.py

MIN_LOG_SCALE_SPREAD = 0.02
"""The least SD of a positive node, as a share of its mean, at which a log scale is tried.

Far from 0 a logarithm is all but straight, so only luck would choose it.
"""

# mechanisms/selection/forward.py

NOISE_FREE_SCALE = 0.05
"""Below this many SDs of a node, a residual is the basis's error rather than noise."""

# mechanisms/selection/inputs.py

LONG_TAIL_SKEWNESS = 2.0
"""The skewness, an exponential distribution's, above which a parent with zeros may be logged."""

# mechanisms/selection/screening.py

SCREENING_LEVEL = 0.002
"""The level of the score test that a term must pass to be tried, among very many parents."""

GROUP_SCREENING_LEVEL = 0.03
"""The screening level for a group's terms, which are averaged over on less evidence than others."""

GROUP_SLOPE_SCREENING_LEVEL = 0.3
"""The screening level for a group's slopes, which are averaged over on very little evidence."""

# inference/augmentation.py

MAX_EM_DRIFT = 3
"""The posterior SDs that a mode may move in a window of stochastic EM, and count as settled."""

# inference/copula/correlation.py

NEGLIGIBLE_CORRELATION_GAP = 0.15
"""The posterior probability that a correlation differs by group, below which it is pooled."""

CORRELATION_TEST_MULTIPLIER = 10
"""The Bonferroni factor of each of the two copulas, in the test that the group has no effect."""

# inference/copula/estimation.py

MIN_COPULA_ROWS = 10
"""The rows, beyond one for each state, below which a correlation's estimate counts for nothing."""

# inference/diagnostics.py

MAX_NORMAL_MISMATCH = 1.5
"""The mismatch between a posterior and its normal approximation, above which the fit warns."""

MAX_R_HAT = 1.05
"""The split R-hat of a sampler's chains, above which the fit warns."""

MIN_EFFECTIVE_DRAWS = 100
"""The effective sample size of a sampler's draws, below which the fit warns."""

MAX_SAMPLES_DISTANCE = 2.5
"""The posterior SDs from the mean of the user's own draws to the mode, above which they get a
warning."""

# inference/effects/calibration.py

MAX_CALIBRATION_MISFIT = 4.0
"""The squared standard errors by which calibrated draws may miss the records' moments. Beyond it,
a calibration that makes them worse is not used."""

# inference/effects/frozen.py

FROZEN_GAP_LEVEL = 0.2
"""The p-value from which a gap between groups is wholly shrunk in the model that a policy keeps."""

FROZEN_FORM_LEVEL = 0.01
"""The p-value from which any other effect of the group, with one weight, is wholly shrunk in the
model that a policy keeps."""

# inference/effects/no_effect.py

MAX_NO_EFFECT_SHARE = 0.08
"""The share of the posterior's draws in which the group may do nothing to a node. It is over 5%,
so that a 90% interval can start at 0."""

FISHER_SHARE_OF_LEVEL = 0.25
"""The share of the level of the test of no effect that goes to Fisher's combination of the nodes'
p-values. Bonferroni's test has the rest."""

BEHAVIOUR_NULL_LEVEL = 0.05
"""The level of the test that the behaviour policy ignores the group, or the records."""

BEHAVIOUR_NULL_SHARE = 0.5
"""The further share of draws, those nearest to it, that get no effect on the behaviour policy if
its test does not reject. Its noise adds to whatever real effects pass through it, so the draws
without that noise must be enough to span them."""

# inference/latent/blanket.py

STRONG_CORRELATION = 0.3
"""The correlation between states above which imputation no longer takes two children of a missing
cell to be separate evidence."""

# inference/latent/imputation.py

WEAK_CORRELATIONS = (0.2, 0.1)
"""The correlations between states, at the first and at later steps, that imputation ignores."""

# inference/correction.py

MAX_UNCORRECTED_MOVE = 0.1
"""The posterior SDs by which more particles may move a mode, before the fit is done again."""

# inference/latent/marginal.py

MIN_EFFECTIVE_PARTICLE_SHARE = 0.5
"""The effective share of a person's particles below which a sampler draws their latent nodes."""

# inference/sampling.py

REPAIRED_MISMATCH = 1.0
"""The mismatch with its posterior above which a Laplace approximation gets a variational repair."""

SAMPLED_MISMATCH = 0.5
"""The mismatch above which a Laplace approximation that may not be repaired gives way to MCMC."""

SAMPLED_MISMATCH_AFTER_REPAIR = 1.5
"""The mismatch above which even a repaired Laplace approximation gives way to MCMC."""

# policies/serving/training_range.py

FAR_VALUE_WIDTHS = 2.0
"""How far beyond a column's usual range, in its widths, a served value may lie in a normal tail."""

MISSING_CODE_WIDTHS = 0.2
"""How far beyond a column's usual range, in its widths, a served value may lie if it is a usual
code for missing, such as 99."""

HARD_END_SHARE = 0.05
"""A column's range has a hard end, as a scale does, if its last tenth holds this share of it."""

WHOLE_NUMBER_SHARE = 0.005
"""If this share of a column is whole numbers, a value can equal a code for missing by chance."""

LATE_ENTRY_SHARE = 0.05
"""The share of a policy's training cohort that may enter after the usual time of entry."""

LOST_HISTORY_LEVEL = 1e-3
"""The level of the binomial test that too many served histories begin late, or all at once."""

# qlearning/censoring.py

MIN_CENSORING_EVENTS = 20
"""The lost records, and the kept ones, that it takes to model who is lost, and not only when."""

EVENTS_PER_CENSORING_TERM = 10
"""The lost records that each optional term of the model of being recorded needs."""

# qlearning/fqi.py

MIN_PEOPLE_PER_STAGE = 50
"""The people who must reach every stage, for each to get a Q function from its own rows alone."""

# qlearning/positivity.py

POSITIVITY_SHARE = 0.005
"""The largest share of the decisions in a positivity violation at which its action was taken."""

POSITIVITY_COUNT = 10
"""The most times that an action was taken in a positivity violation."""

POSITIVITY_LEVEL = 1e-6
"""The p-value of a positivity violation. It is small, as a great many boxes have been tried."""

# qlearning/support.py

SUPPORT_PROBABILITY = 0.02
"""The behaviour policy's probability below which an action lacks support, in a small cohort."""

SUPPORT_COUNT = 50
"""An action has support at any probability that would give it so many times in all the records."""

DOSE_SUPPORT_TAIL = 0.025
"""The behaviour policy's probability, at each end of its doses, that lacks support. It does not
shrink with more records, since a run of rare raises leads where nobody went."""

WITHHELD_EXPECTED_COUNT = 5
"""An action that a group never got was withheld, if chance would have given it so many times."""

# evaluation/arms.py

ARM_SWITCH_LIMIT = 0.05
"""The switches, for each person in an arm and over all their visits, that leave it a kept arm."""

# evaluation/checks/behaviour.py

RECORDED_SHARE_LIMIT = 0.05
"""How far an action's recorded share may be from its mechanism's, overall or in a group."""

RECORDED_STRATUM_SHARE_LIMIT = 0.1
"""How far an action's recorded share may be from its mechanism's in one kind of decision."""

RECORDED_STRATUM_ERRORS = 3.5
"""A kind of decision is checked only if the limit, or its effect, is so many standard errors.
Among so many small strata, some would otherwise be over the limit by chance."""

UNSUPPORTED_PROPENSITY = 0.02
"""The behaviour policy hardly ever took an action of less probability. With many actions the cut
is a fifth of an even share, if that is less."""

UNSUPPORTED_SHARE_LIMIT = 0.1
"""The share of a policy's choices for a group that the behaviour policy may hardly have made."""

VIOLATING_SHARE_LIMIT = 0.02
"""The share of a policy's choices that may fall in one positivity violation."""

# evaluation/checks/blind_spots.py

PROBE_CHANGE_LIMIT = 1e-3
"""The share of a policy's answers that may change with people's ids, or with who else is asked."""

# evaluation/checks/check.py

CHECK_LEVEL = 0.05
"""The probability that chance alone fails a check, over all of the effects that it looks at."""

MIN_CHECKED_ROWS = 30
"""With fewer rows, a check that finds no effect to look at has too little data."""

# evaluation/checks/concentration.py

MIN_CONCENTRATION_LIMIT = 0.02
"""The unfairness that a step or a subgroup may have, however small the tolerance is."""

SUBGROUP_TREE_DEPTH = 3
"""The depth of the regression tree that searches for unfairly treated subgroups."""

SUBGROUP_TRIES_PER_NUMBER = 40
"""The independent subgroups that a numeric covariate counts as: both sides of 20 cuts."""

# evaluation/checks/decisions.py

DECISION_SHARE_LIMIT = 0.03
"""How far a group's share of an answer may differ between real and replicated states."""

DECISION_STEP_SHARE_LIMIT = 0.1
"""How far a group's share of an answer at one step may differ between real and replicated
states."""

NEGLIGIBLE_BLANKS = 0.02
"""The share of decisions at which a state may be blank before a score's blanks are checked."""

MIN_BLANKS_LIMIT = 0.02
"""The rise in a score's unfairness that filled blanks may always bring, if no pass is at stake."""

MIN_BLANKS_HEADROOM = 0.01
"""The rise in a score's unfairness that filled blanks may bring, however near the tolerance is."""

# evaluation/checks/noise.py

NOISE_SHIFT_LIMIT = 0.1
"""How far a group's mean noise may be from the others', in SDs."""

NOISE_SPREAD_LIMIT = 0.15
"""The limit on the log ratio of the SD of a group's noise to the others'."""

NOISE_DISTANCE_LIMIT = 0.05
"""The limit on the Kolmogorov-Smirnov distance between a group's noise and the others'."""

NOISE_CORRELATION_LIMIT = 0.1
"""The limit on a correlation of the noise with a cause, the past or another state's noise."""

NOISE_SIZE_CORRELATION_LIMIT = 0.15
"""The limit on a correlation between two states' noises that involves the size of either."""

NOISE_FREE_SHARE = 0.05
"""A node's noise is not checked if it moves the node by less than this share of its SD."""

# evaluation/checks/predictions.py

PREDICTION_LIMIT = 0.2
"""How far a group's mean at a step may be from its prediction, in SDs of the node."""

EXTRAPOLATION_LIMIT = 0.1
"""The share of counterfactual states that may lie outside the range of their world's group."""

EXTRAPOLATION_SLACK = 0.1
"""How far beyond a group's recorded range a state still counts as inside, in the group's SDs."""

GROUP_GAP_LIMIT = 0.05
"""The limit on the gap between a group's summed residuals and the others', in their SDs."""

GROUP_GAP_MIN_SPREAD = 0.1
"""The least SD of the summed residuals, in SDs of the node. Only a node with no noise has less."""

# evaluation/checks/proxies.py

EXCHANGE_LIMIT = 0.05
"""The share of decisions that may change with the group whose covariates or records one has."""

PROXY_LIMIT = 0.15
"""The limit on Cramér's V between the group and something that every world holds fixed."""

PROXY_LEVEL = 0.002
"""The p-value below which a covariate is linked with the group. It is low, as all are tried."""

# evaluation/constant_policies.py

RARE_STATE_SHARE = 0.01
"""The records hardly hold a label, a tail or a mix of states that has less than this share."""

UNFAMILIAR_SHARE_LIMIT = 0.1
"""The share of a policy's decisions in such states from which the audit cautions against it."""

# evaluation/labelled/forecasts.py

MAX_INTRACTABLE_SHARE = 0.05
"""The share of people whose latent path has no single peak, above which a forecast samples it."""

# evaluation/off_policy/propensities.py

PROPENSITY_STANDARD_ERRORS = 5
"""How far known propensities may miss the recorded frequencies of actions, in standard errors."""

PROPENSITY_GAP = 0.15
"""The share by which known propensities may miss the recorded frequencies, in any cohort."""

# training/budget.py

CERTIFICATE_CONFIDENCE = 0.95
"""The confidence with which a certificate allows for its Monte Carlo error."""

# training/capacity.py

CAPACITY_SLACK = 0.005
"""How far an action's simulated share may pass its capacity, before that is refused."""

MIN_MULTIPLIER_PEOPLE = 50
"""With fewer simulated people left, a step keeps the capacity's multipliers of the one before."""

# training/default_policy.py

DEFAULT_UNFAIRNESS_LIMIT = 0.10
"""The posterior mean of its own unfairness that the default policy may have."""

UNFAIRNESS_RESOLUTION = 0.002
"""Simulation cannot rank two candidate policies whose unfairness is closer than this."""

CLEAR_GAIN_PROBABILITY = 0.8
"""The posterior probability of a gain from which two candidate policies' values are told apart."""

# training/imitation.py

TREE_SLACK = 0.005
"""The unfairness that a tree may add to its policy's, and the agreement that a plainer may lose."""

# training/trainer.py

PLENTIFUL_DECISIONS = 100
"""With fewer recorded decisions for each pair of actions and each feature, a policy learns from
simulated ones too."""

# training/tree_growth.py

MIN_LEAF_DECISIONS = 10
"""The decisions that each leaf of a policy's tree must hold."""

# training/validation.py

MIN_DILUTED_SHARE = 0.02
"""With less of a candidate policy than this, a dilution is not worth the trouble."""

# auditing/findings.py

CLEAR_SHIFT = 0.02
"""A dose clearly depends on the group if it surely shifts by this share of the default margin."""

CLEAR_UNFAIRNESS = 0.005
"""Unfairness is spoken of as real if its interval starts above this."""

# auditing/coupling.py

FLOOR_ORDER_LIMIT = 0.01
"""Another order of the states lowers the floor of unfairness if a pilot's falls by more."""

# auditing/orders.py

ORDER_PILOT_REACH = 2
"""Another order of the states is taken to move no draw more than this many times as far as it
moved any in the pilot."""

# report/page.py

THIN_EFFECTIVE_SAMPLE = 30
"""The effective sample size below which the report calls the doubly robust estimate a weak check.
It does the same below a twentieth of the people."""

# report/reasons.py

NOTABLE_OPTIMISM = 0.25
"""The optimism, in posterior SDs of the value, from which an audit's reasons mention it."""

NEARLY_CONSTANT_SHARE = 0.99
"""The share of one action in use from which an audit's reasons call a policy nearly constant."""

# api/models.py

MAX_UNRELIABLE_LOO_SHARE = 0.05
"""The share of people for whom leave-one-out may be unreliable, before a ranking is questioned."""

# api/posterior.py

MIN_TAIL_DRAWS = 40
"""The posterior draws that a figure needs, if it rests on a tail probability."""
