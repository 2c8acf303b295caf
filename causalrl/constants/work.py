"""The limits of work: draws, rows, iterations and memory, under the file that each is for.

Those that `effort` lifts pass through `shortcuts.allowance` where they are used.
"""

# _runtime/threads.py

MAX_THREADS = 4
"""The threads among which the package shares its own work. More would wait for the interpreter."""

# data/conditions.py

LONGEST_CONDITION = 2_000
"""The most characters in the text of a condition, as `allowed=` takes it."""

# data/ingest/design/events.py

MOST_EVENT_CANDIDATES = 20
"""So many of the commonest values of a reward are tried as events that end the process."""

# data/ingest/infer.py

MOST_WORLDS = 128
"""The most combinations of the sensitive attributes that are read. Each is a world."""

MOST_ACTIONS = 64
"""The most labels that an action column may have, and the most candidate doses."""

MOST_DEFAULT_DOSES = 48
"""The most candidate doses, unless the user gives them."""

RARE_DOSE_SHARE = 0.005
"""The share of the recorded doses that may lie beyond each end of the default candidates."""

DOSE_QUADRATURE_POINTS = 32
"""The doses that stand for the behaviour policy's distribution at one decision."""

PROPENSITY_QUADRATURE_POINTS = 512
"""The same, where the probability of each candidate dose is wanted."""

DOSE_QUADRATURE_ROWS = 1_000
"""The decisions for which so many doses are held at once."""

MOST_COLUMN_LABELS = 1_000
"""The most labels that a state or a covariate may have."""

MOST_SITES = 500
"""The most labels that a cluster column may have."""

# data/io/files.py

TITLE_ROWS = 100
"""The rows at the top of a text file or a sheet among which its header is looked for."""

# model/equation.py

MECHANISM_BLOCK_ROWS = 48_000
"""The rows that a Pyro mechanism gets at a time: few enough to stay in the processor's cache."""

PRIOR_MEDIAN_DRAWS = 41
"""The draws from which the medians of a mechanism's priors are taken, to use before any fit."""

# mechanisms/default_graph.py

MAX_WHOLE_HISTORY_STAGES = 3
"""In a trial with at most so many stages, the default graph lets each read all the earlier ones."""

# mechanisms/history.py

MAX_REMEMBERED_STAGES = 12
"""The longest trial in which an outcome may read each earlier stage's values by themselves."""

MAX_REMEMBERED_LEVELS = 12
"""Of a labelled column's levels, so many of the commonest have summaries of their past."""

# mechanisms/network.py

NETWORK_BATCH_ROWS = 256
"""The rows in a minibatch of a network's training, unless that would make too many batches."""

MAX_NETWORK_BATCHES = 200
"""The most minibatches in one epoch of a network's training."""

# mechanisms/regression/design.py

DESIGN_CHUNK_ROWS = 50_000
"""The most rows for which a default regression's design matrices are held at once."""

# mechanisms/regression/estimating.py

CALIBRATION_SAMPLE_ROWS = 6_000
"""About so many rows give the slopes with which a default mechanism is held to the records."""

# mechanisms/regression/gauss_newton.py

GAUSS_NEWTON_STEPS = 8
"""The Gauss-Newton steps toward a default regression's mode before BFGS takes over, and between
each two later measurements of the information."""

MAX_MODE_STEPS = 40
"""The most steps toward a default regression's mode, while its terms are being chosen."""

# mechanisms/regression/terms.py

MAX_CALENDAR_KNOTS = 100
"""The most knots that a curve in calendar time has, at one for each period."""

MAX_CURVE_KNOTS = 16
"""The most knots of a default regression's curve in any other parent."""

# mechanisms/selection/candidates.py

MAX_UNTESTED_WEIGHTS = 12
"""So many weights of one kind are cheap enough to keep, shrunk, without asking for evidence."""

# mechanisms/selection/choice.py

TERM_SEARCH_FIRST_ROWS = 20_000
"""The rows on which the search for a default regression's terms begins. They find most of them."""

# mechanisms/selection/curves.py

SHARED_CURVE_ROUNDS = 25
"""The rounds of alternating least squares that fit one curve for all groups or actions."""

# mechanisms/selection/forward.py

TERM_SEARCH_ROUNDS = 10
"""The most rounds in which terms are added to a default regression."""

TERM_SEARCH_LAST_ROUNDS = 3
"""The most further rounds of that search, on all the rows or after curves have been shared."""

MAX_REGRESSION_WEIGHTS = 400
"""The most weights that the search gives a default regression, apart from those of sites."""

# mechanisms/selection/screening.py

MAX_UNSCREENED_PARENTS = 16
"""With more regressors than this, a default regression only tries terms that a test hints at."""

MAX_SCREENING_ROWS = 50_000
"""The rows on which very many parents are screened. No more than a design's first chunk is read."""

# inference/augmentation.py

EM_WINDOW = 6
"""The rounds of stochastic EM over which the modes' drift is measured, and the copula is kept."""

MAX_EM_ROUNDS = 40
"""The rounds of stochastic EM, after which a fit with missing cells stops waiting to settle."""

AUGMENTATION_CHAINS = 6
"""The chains of data augmentation, each with its own imputation of the missing cells."""

AUGMENTATION_WARMUP = 2
"""The rounds of data augmentation that are discarded."""

AUGMENTATION_ROUNDS = 8
"""The rounds of data augmentation whose imputations the posterior draws share."""

# inference/behaviour.py

MAX_BEHAVIOUR_ROWS = 50_000
"""The rows from which the behaviour policy, or summaries of the past, are learnt without a fit."""

MIN_BEHAVIOUR_PEOPLE = 200
"""The people from whom the behaviour policy is learnt without a fit, however long their records."""

# inference/copula/correlation.py

CORRELATION_MEAN_DRAWS = 400
"""The further draws from which the posterior mean of each group's correlation is found."""

# inference/copula/estimation.py

COPULA_EM_ROUNDS = 120
"""The rounds of stochastic EM for the correlations between states."""

QUICK_COPULA_EM_ROUNDS = 30
"""The rounds of stochastic EM for one group's correlations, or for those used only to impute."""

MAX_COPULA_ROWS = 10_000
"""The rows on which the correlations between states are refined."""

# inference/correction.py

CORRECTION_BATCHES = 32
"""The batches of particles that correct a fit for the bias of the likelihood's one batch."""

CORRECTION_CHAINS = 32
"""The Markov chains for each person whose latent nodes need a sampler, when a fit is corrected."""

CORRECTION_ROUNDS = 6
"""The times that those chains are run, and the mode is moved."""

CORRECTION_SWEEPS = 4
"""The sweeps over the latent nodes in each of those rounds."""

# inference/effects/averaging.py

AVERAGED_FORMS = 200
"""The forms of the group's effects that are drawn, each by its own Gibbs chain."""

FORM_GIBBS_SWEEPS = 12
"""The sweeps of each Gibbs chain over the forms of the group's effects."""

# inference/effects/calibration.py

MAX_CALIBRATION_STEPS = 6
"""The steps of Newton's method, in which a mechanism's anchors solve their estimating equations."""

CALIBRATION_TRAIT_DRAWS = 8
"""The draws of the latent traits over which the calibration of a mechanism is averaged."""

# inference/ensemble.py

MAX_NORMAL_WEIGHTS = 24
"""The most `pyro.param` numbers in a block that are fitted as others are, with no ensemble."""

ENSEMBLE_MEMBERS = 25
"""The networks that are trained on bootstrap samples, and that the posterior draws share."""

HELD_OUT_SHARE = 0.1
"""The share of the people who only say when to stop training the network that a policy keeps."""

MAX_TRAINING_STEPS = 1000
"""The steps of L-BFGS for one network."""

TRAINING_PATIENCE = 30
"""The least steps for which a network's training goes on without a gain on the people left out."""

# inference/fit.py

KNOWN_MODEL_DRAWS = 100
"""The times that an audit repeats known parameters, since noise and simulation still vary."""

# inference/laplace.py

MAX_MODE_ROUNDS = 60
"""The times that the search for a posterior mode may measure the curvature and optimise again."""

STARTING_PRIOR_DRAWS = 41
"""The draws from the prior among which the search for a posterior mode finds its start."""

# inference/latent/blanket.py

IMPUTATION_SUMMARY_STEPS = 3
"""The steps through which a missing cell is judged by the running averages that it enters."""

# inference/latent/imputation.py

LATENT_SWEEPS = 3
"""The further sweeps over the latent nodes of the people for whom a normal is a poor proposal."""

RANDOM_WALK_STEPS = 16
"""The proposals in one sweep for an unknown cell of a joint mechanism."""

IMPUTATION_SWEEPS = 3
"""The Metropolis-Hastings sweeps over the missing cells, before an imputation is used."""

MAX_ENUMERATED_VALUES = 12
"""The distinct values of a discrete column, up to which each is tried for a missing cell."""

MAX_HELD_GAPS = 10
"""The later missing cells that imputation moves together with one whose value they repeat."""

# inference/latent/moves.py

MAX_PEAK_ROUNDS = 8
"""The parabolas that are fitted to find the peak of a missing cell's distribution."""

# inference/latent/bootstrap.py

BOOTSTRAP_PARTICLES = 64
"""The particles for each draw and person, where no normal describes the latent nodes."""

MAX_BOOTSTRAP_PATHS = 4_000_000
"""The draws times those particles times people and steps that are held together."""

# inference/latent/filtering.py

MAX_FILTERED_CLASSES = 64
"""The combinations of the discrete latent nodes' levels that a filter can follow."""

# inference/latent/marginal.py

LIKELIHOOD_PARTICLES = 16
"""The fixed draws of each person's continuous latent path over which the likelihood is summed."""

THRESHOLD_PARTICLES = 64
"""The same, if a mechanism has a threshold, so that they cannot follow the parameters."""

SMOOTHER_PARTICLES = 8
"""The fresh draws of that path, of which one is kept, for each draw of the parameters."""

MAX_LATENT_DENSITIES_AT_ONCE = 500_000
"""The densities of one equation that are held together, when latent paths are drawn."""

QUADRATURE_NODES = (1, 11, 7, 5)
"""The most Gauss-Hermite nodes on an axis, for none, one, two or three continuous latent traits."""

# inference/latent/newton.py

MAX_NEWTON_ROUNDS = 25
"""The steps in which the peak of a person's latent path must be found, or a sampler takes over."""

# inference/latent/window.py

MAX_LATENT_COMBINATIONS = 4096
"""The combinations of discrete latent values, with their lags, that are summed over at one step."""

# inference/mcmc.py

SLICE_WARMUP = (30, 30, 30)
"""The sweeps in each round of the slice sampler's warm-up. Its axes are learnt after each."""

SLICE_THINNING = 3
"""The slice sampler's sweeps for each draw that is kept."""

# inference/objective.py

MAX_DENSITIES_AT_ONCE = 1_000_000
"""The rows times points whose log densities are held together, when a fit is checked."""

# inference/options.py

MAX_POSTERIOR_DRAWS = 100_000
"""The draws that a posterior may have. The errors about it spell the number out."""

# inference/sampling.py

REPAIR_STEPS = (150, 600)
"""The steps of a variational repair: a short run, and a long one if that was not enough."""

MAX_SLICED_PARAMETERS = 6
"""The parameters of a block that is slice sampled when its normal is poor. More take NUTS."""

MIN_SLICE_DRAWS = 200
"""The draws of the slice sampler at a wall. It makes twice as many for a poor normal."""

MIN_FALLBACK_NUTS_DRAWS = 600
"""The draws of NUTS, when it stands in for a poor Laplace approximation."""

# inference/svi.py

SVI_BATCH_ROWS = 10_000
"""The rows in a minibatch of stochastic variational inference."""

MAX_SVI_BATCHES = 100
"""The minibatches into which stochastic variational inference splits the people."""

# policies/fair_states.py

FAIR_STATE_PARTICLES = 16
"""The most sampled sets of worlds that a fair state follows, where noise is left open."""

FAIR_STATE_TRAIT_PARTICLES = 64
"""The sampled sets of worlds that a fair state follows, as a grid over the latent traits."""

FAIR_STATE_SWITCHING_PARTICLES = 4
"""The sampled sets of worlds in a fair state, for each level of a discrete latent state."""

FAIR_STATE_REPLAYS = 64
"""The replays of a node in a world that a fair state's particles may cost together, at one step."""

# policies/splits.py

MAX_SPLIT_LABELS = 30
"""The most labels of one column, the commonest first, on which a decision tree may split."""

# qlearning/basis.py

BASIS_ROWS = 20_000
"""About how many states set the scale and the knots of a Q function's basis."""

MAX_MULTIPLIED_AXES = 8
"""The axes of a state that get products in a Q function's basis, if there is no room for all."""

# qlearning/censoring.py

MAX_CENSORING_WEIGHT = 20
"""Where a weight for dropout or a missing record is clipped, relative to its step's usual one."""

MAX_CENSORING_TERMS = 60
"""The products and step functions in the model of being recorded, beside its main effects."""

# qlearning/confident.py

CONFIDENT_POLICY_ROWS = 2_000
"""The rows for which a confident policy holds every posterior draw of its Q values at once."""

# qlearning/fqi.py

MAX_FQI_ITERATIONS = 2000
"""Where fitted Q-iteration stops by default, however near to 1 the discount is."""

FQI_TOLERANCE = 1e-4
"""The change in the states' values, as a share of their range, at which Q-iteration stops."""

REFITTED_FQI_TOLERANCE = 5e-3
"""The tolerance of Q-iteration with a network or a user's regressor, which never settle exactly."""

NEURAL_STAGE_REFITS = 5
"""The fits of a neural Q function to one stage. Each is short, and goes on from the last."""

# qlearning/learners.py

MAX_Q_TERMS = 250
"""The terms in the basis of the default Q function. Many actions or states leave room for fewer."""

# qlearning/positivity.py

MAX_POSITIVITY_ROWS = 20_000
"""The decisions that are searched for positivity violations."""

POSITIVITY_TREE_LEAVES = 24
"""The leaves of the classification tree that proposes an action's positivity violations."""

# qlearning/ridge.py

MAX_Q_TUNING_ROUNDS = 12
"""The updates of the Q function's ridge penalties, each time that they are tuned."""

# qlearning/safe.py

MAX_SHARED_Q_WEIGHTS = 600
"""The weights of the default Q function, over all the parts that doses or treatments share."""

Q_POSTERIOR_DRAWS = 64
"""The draws of a confident policy's Q function."""

SAFE_ITERATION_DISCOUNT = 0.03
"""Safe improvement looks ahead until the discount is below this, and cannot move a decision."""

# qlearning/support.py

MAX_SUPPORT_ROWS = 50_000
"""The pairs of a decision and an action from which the support constraint is learnt."""

MAX_SUPPORT_TERMS = 60
"""The terms of the support constraint's logistic regression."""

# qlearning/transitions.py

WORLD_SAMPLES = 4
"""The samples of each person's counterfactual worlds that a policy learns from."""

CHEAP_WORLD_SAMPLES = 16
"""The samples of each person's counterfactual worlds that the default Q function learns from."""

MAX_SAMPLED_STATES = 50_000
"""The fair states from which a policy's worlds are sampled no further. The default Q function
takes up to four times as many, if they are narrow."""

# evaluation/arms.py

MAX_ARM_PEOPLE = 2000
"""The people on whom a policy is probed for keeping the arm that it first gave."""

# evaluation/checks/blind_spots.py

PROBED_PEOPLE = 300
"""The people on whom a user's policy is probed for reading ids or other people's rows."""

# evaluation/checks/check.py

MIN_SAMPLED_PEOPLE = 200
"""The people whom a check reads, however long their follow-up is."""

# evaluation/checks/concentration.py

CONFIRMED_SUBGROUPS = 2
"""The most suspect subgroups whose unfairness is measured by a pass of their own."""

MAX_SUBGROUP_PEOPLE = 1000
"""The people of a suspect subgroup on whom its unfairness is measured."""

# evaluation/checks/context.py

MAX_CHECKED_ROWS = 100_000
"""The rows that the checks of an audit read. With more, they read a sample of the people."""

# evaluation/checks/decisions.py

STATE_REPLICATES = 4
"""The replicates of each recorded state about which a policy is asked."""

REPLICATED_PEOPLE_AT_ONCE = 2000
"""The people whose replicated states a policy is asked about in one call."""

BLANKS_CHECK_DRAWS = 10
"""The draws under which a score's blanks are filled in."""

BLANKS_CHECK_PEOPLE = 200
"""The people whose blanks are filled in, to check a score."""

# evaluation/checks/noise.py

NOISE_LAGS = 4
"""The steps back over which the noise is correlated with the past."""

NOISE_REPLICATES = 4
"""The replicates from the copula with which the correlations between states are compared."""

# evaluation/checks/predictions.py

PREDICTION_REPLICATES = 20
"""The replicates of each row that give the model's one-step prediction of it."""

GROUP_GAP_NOISE_PAIRS = 6
"""The antithetic pairs of replicates that give each row's expected normal score."""

GROUP_GAP_DRAWS = 12
"""The draws that show how far the posterior's doubt moves a gap in the groups' residuals."""

GROUP_GAP_LABELS = 4
"""The commonest labels of a node, or actions, for which the groups' residuals are compared."""

# evaluation/checks/proxies.py

EXCHANGED_VERSIONS = 1200
"""The versions of people, in all, who are given a donor's covariates, entry time or blanks."""

MIN_EXCHANGED_PEOPLE = 20
"""The people who are given donors' covariates, however many groups there are."""

EXCHANGE_ROUNDS = 3
"""The donors that each person gets from each half of each group."""

MAX_PROXY_ROWS = 20_000
"""The rows on which a learnt policy is probed for resting on undeclared covariates."""

# evaluation/constant_policies.py

ACTION_RANKING_DRAWS = 24
"""The draws under which the single actions are ranked by their value."""

UNFAMILIAR_DRAWS = 20
"""The draws under which a policy is simulated, to see whether it leaves the recorded states."""

UNFAMILIAR_DECISIONS = 10_000
"""The decisions that are simulated in all, to see whether a policy leaves the recorded states."""

MAX_NEIGHBOUR_ROWS = 4_000
"""The rows on each side of the search for a simulated state's nearest recorded neighbour."""

# evaluation/labelled/pieces.py

MAX_COUNTERFACTUAL_PATHS = 200_000
"""The draws times worlds times people whose counterfactuals are computed together."""

# evaluation/deployed.py

VALUE_PEOPLE = 500, 8000
"""The range of the people simulated in each draw for value, at the usual effort. Within it they
are as many as were audited, since a narrower posterior takes more people to resolve."""

DEPLOYED_PEOPLE = 300, 2000
"""The range of the people simulated in each draw for deployed unfairness, at the usual effort.
Within it they are half as many as were audited."""

MIN_SIMULATED_PEOPLE = 100
"""The people simulated in each draw for value or deployed unfairness, whatever they cost."""

MIN_DEPLOYED_DRAWS = 40
"""The draws that deployed unfairness keeps when a costly model makes it leave some out."""

# evaluation/labelled/forecasts.py

FORECAST_PARTICLES = 16
"""The particles for each draw and class, where a forecast must sample blank cells or switches."""

MAX_FORECAST_PATHS = 30_000
"""The draws times particles times people that are forecast together."""

# evaluation/likelihood.py

GHK_PATHS = 16
"""The paths of the GHK simulator, for the copula's likelihood of discrete states."""

# evaluation/off_policy/estimators.py

OFF_POLICY_BUNDLES = 150
"""The bundles into which off-policy evaluation deals people or sites, and which it resamples."""

OFF_POLICY_FOLDS = 5
"""The folds over which the doubly robust estimate is cross-fitted."""

OFF_POLICY_RESAMPLES = 200
"""The bootstrap resamples behind an off-policy estimate's interval."""

MAX_FQE_WEIGHTS = 240
"""The weights of fitted Q evaluation's regression, over all actions and stages."""

MAX_FQE_MEMORY = 64
"""The numbers of a policy's memory that fitted Q evaluation reads."""

MAX_IMPORTANCE_RATIO = 1000
"""Where one over the propensity of a single step is clipped, in the doubly robust estimate."""

# evaluation/people.py

MAX_DONOR_COMPLETIONS = 8
"""The draws under which the donors' unknown first states and latent traits are imputed."""

MAX_COMPLETED_DONORS = 20_000
"""The donors whose first values are imputed, counted once for each draw that does it."""

MIN_SIMULATED_PER_GROUP = 4
"""The fewest simulated people in a group, which is enough to measure their spread."""

# evaluation/plan.py

AUDIT_WORK = 4e8
"""The evaluations of a mechanism that each part of an audit may spend: a few seconds of a core."""

MIN_WORK_FOR_PROCESSES = 3.5e8
"""The evaluations from which a part of an audit is spread over processes. Starting them takes
seconds, which only a long part wins back."""

MIN_EFFORT_FOR_PROCESSES = 5
"""The effort from which an audit uses a process on every core, which then beats a few threads."""

MAX_PIECE_CELLS = 60_000
"""The draws times worlds times people in one piece of an audit."""

PIECE_CELL_WIDTH = 24
"""The values that a policy may hold for each cell of a piece, before pieces get fewer cells."""

# evaluation/sweep.py

MAX_SUBSAMPLES = 20
"""The most subsamples into which an audit deals the people, so that each meets fewer draws."""

MIN_SUBSAMPLE_DRAWS = 10
"""The fewest draws that a subsample of an audit's people meets."""

MIN_SUBSAMPLE_PEOPLE = 60
"""The fewest people in a subsample of an audit."""

MAX_TILE_CELLS = 20_000_000
"""The most completed states, over draws, people and steps, that one task of an audit holds."""

MAX_KEPT_IMPUTATIONS = 10_000_000
"""With more unknowns than this over all draws, each pass of an audit imputes for itself."""

MIN_THREADED_IMPUTATIONS = 500_000
"""With fewer unknowns, imputation's steps are so small that threads only wait for each other."""

# training/capacity.py

CAPACITY_PEOPLE = 8_000
"""The simulated people in whom a capacity's multipliers are set."""

MIN_CAPACITY_PEOPLE = 1_000
"""The fewest simulated people in whom a capacity is met, however costly the model."""

CAPACITY_DRAWS = 40
"""The posterior draws that share the people in whom a capacity's multipliers are set."""

# training/default_policy.py

DILUTION_TRIES = 3
"""How often the default policy is diluted and measured again, to bring it within its limit."""

# training/imitation.py

MAX_TREE_WORLDS = 3
"""The groups in whose worlds a fair policy's tree may read the states."""

TREE_WORLD_SHARE = 0.1
"""The share of the people that a group needs, unless it is the largest, for a tree in its world."""

TREE_UNFAIRNESS_DECISIONS = 10_000
"""The recorded decisions at which a tree's unfairness is held against its policy's."""

TREE_UNFAIRNESS_REPEATS = 4
"""The samples of each person's worlds in which a tree's unfairness is measured."""

TREE_SOFTENING_TRIES = 4
"""How often a tree is measured and softened. With allowed actions, unfairness is not linear."""

# training/optimism.py

OPTIMISM_SPLITS = 4
"""The splits of the people into halves, over which a policy's optimism is averaged."""

OPTIMISM_REPEATS = 6
"""The simulated cohorts for each half's model, when a policy's optimism is measured."""

MAX_OPTIMISM_DECISIONS = 20_000
"""The recorded decisions from which a policy is learnt again, to measure its optimism."""

# training/search/actor.py

ACTOR_UNITS = 32
"""The hidden units of a searched policy's network."""

ACTOR_BATCH = 1800
"""The decisions, counted in every world, in each gradient step of the policy search's actor."""

# training/search/actor_critic.py

SEARCH_DRAWS = 25
"""The posterior draws from which the policy search takes its people."""

SEARCH_LOGGED_DECISIONS = 120_000
"""The recorded decisions that the policy search reads, counted in every draw and world."""

SEARCH_SIMULATED_DECISIONS = 50_000
"""The decisions that each round of the policy search simulates, counted in every world."""

ACTOR_STEPS = 40
"""The actor's gradient steps in each round of the policy search that only leads to a level."""

KEPT_ACTOR_STEPS = 100
"""The actor's gradient steps in each round of the policy search whose network is kept."""

CRITIC_WARM_UP = 5
"""The critic's turns in the first round of the policy search."""

# training/search/critic.py

CRITIC_UNITS = 48
"""The units in each of the two hidden layers of the policy search's critic."""

CRITIC_BATCH = 512
"""The decisions in each gradient step of the policy search's critic."""

CRITIC_STEPS = 50
"""The gradient steps in each turn of the policy search's critic."""

# training/trainer.py

SIMULATED_DECISIONS = 100_000
"""The decisions that the posterior simulates for a policy to learn from."""

ROUGH_SIMULATED_DECISIONS = 10_000
"""The simulated decisions for a policy that is learnt again only to measure its optimism."""

SIMULATING_DRAWS = 50
"""The posterior draws that share the simulated decisions from which a policy learns."""

LOOKAHEAD_REPEATS = 8
"""The simulated cohorts in which Q functions with different lookaheads are compared."""

LOOKAHEAD_DISCOUNT = 0.02
"""Lookaheads are compared until the discount is below this, and cannot change their order."""

# training/tree_growth.py

MAX_TREE_ROWS = 50_000
"""The decisions in which the cuts of a policy's tree are searched for."""

TREE_LOOKAHEAD_DEPTH = 2
"""The levels of a policy's tree at which splits by group, previous action or step are tried."""

TREE_LOOKAHEAD_LABELS = 3
"""The commonest labels of a group or a previous action that are tried as such a split."""

# training/validation.py

RANKING_DRAWS = 50
"""The posterior draws in which candidate policies are compared."""

# auditing/advantages.py

MIN_ADVANTAGE_FUTURES = 20
"""The fewest futures that are simulated for each draw and action, for one person's advantages."""

MAX_ADVANTAGE_FUTURES = 2000
"""The most futures that are simulated for each draw and action, for one person's advantages."""

# auditing/evidence.py

MAX_EVIDENCE_ROWS = 100_000
"""The decisions from which unfairness is shown without the causal model."""

MAX_ADJUSTED_LEVELS = 30
"""The commonest labels of a covariate, or spans of steps, for which a recorded gap is adjusted."""

# auditing/orders.py

MAX_STATE_ORDERS = 4
"""The other orders of the states under which a verdict is tried."""

ORDER_PILOT_DRAWS = 8
"""The draws that show how far another order of the states can move unfairness."""

# storage/models.py

PROBE_INPUTS = 96
"""The made-up inputs on which a saved mechanism of the user's is compared with the one passed."""

# report/page.py

MAX_REPORT_PLOTS = 6
"""The most plots of one kind that the report holds."""

MAX_REPORT_ARMS = 4
"""The most arms of a trial that the report holds against each other."""

MAX_REPORT_DISPARITIES = 3
"""The most pairs of groups whose gap the report takes apart."""

MAX_PRINTED_CHECKS = 2
"""The most checks that a printed result gives in full. It only names any others."""

MAX_REPORT_ROWS = 60
"""The longest table that the report holds."""

# policies/scores.py

MAX_FLOOR_THRESHOLDS = 20
"""The most thresholds of a score at which its floor is measured, as each takes a sum by step."""

# api/scores.py

MAX_THRESHOLDS = 200
"""The most thresholds at which a score can be audited."""

# evaluation/observed/ and evaluation/resampling.py

RECORD_RESAMPLES = 1000
"""The bootstrap resamples behind the interval of a group metric, or of Kaplan and Meier's curve."""

MAX_RESAMPLED_WEIGHTS = 4_000_000
"""The most bootstrap weights that are held at once."""

# evaluation/misrecording.py

MISRECORDING_IMPUTATIONS = 10
"""How many draws of everyone's true group the posterior's draws are shared among."""

MISRECORDING_CHOICE_ROUNDS = 3
"""After so many rounds the mechanisms' terms are chosen again, and not just their weights."""

MISRECORDING_REMAINDER = 0.005
"""The share of the labels' bias that may be left when those draws begin. A confounder slows the
rounds down, so more is then left."""

MAX_MISRECORDED_SHARE = 0.3
"""The largest share of wrong labels that can be tried. The rounds grow without bound toward 0.5."""

# api/trees.py

MAX_TREE_DEPTH = 8
"""The deepest decision tree that a policy can be turned into."""

# studies/runner.py

STUDY_COHORTS = 100
"""The simulated cohorts, of several hundred people each, behind every true figure of a study."""

# interop/d3rlpy.py

D3RLPY_PASS_ROWS = 16_384
"""The rows in one pass through a d3rlpy network, whose hidden layers dwarf the states."""

# interop/pycfrl.py

PYCFRL_PROBE_PEOPLE = 200
"""The people on whose histories a PyCFRL agent is tried, to see how it makes its choices random."""

PYCFRL_PROBE_STEPS = 10
"""The steps of each history on which a PyCFRL agent is tried."""

# model/noise/unlisted.py

MAX_SUMMED_VALUES = 10_000
"""The most integers whose masses are summed, for a distribution that has no CDF."""

SUMMED_BLOCK_VALUES = 16
"""The integers whose masses are held at once for each row, while they are summed."""
