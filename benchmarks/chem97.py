"""`pool` on held-out pupils of Chem97: `python -m benchmarks.chem97 PATH/chem97.csv`."""

import sys
import time

import jax
import numpy as np
import pandas as pd
import statsmodels.api as sm

import conjax as cx

jax.config.update("jax_enable_x64", True)
table = pd.read_csv(sys.argv[1])
X = np.c_[np.ones(len(table)), table["gcsecnt"], table["gender"] == "F", table["age"]]
y, school = table["score"].to_numpy(float), table["school"].to_numpy() - 1
is_held_out = np.random.default_rng(0).uniform(size=len(y)) < 0.2
train, test = ((X[rows], y[rows], school[rows]) for rows in (~is_held_out, is_held_out))


def report(name, states):
    prediction = jax.vmap(cx.predict)(states[test[2]], test[0])
    error = np.sqrt(np.mean((prediction.loc - test[1]) ** 2))
    print(f"{name:10} log density {prediction.log_prob(test[1]).mean():.4f}, RMS error {error:.4f}")


start = time.perf_counter()
fit = cx.fit("score ~ gcsecnt + gender + age", table[~is_held_out], by="school", prior="pooled")
print(f"fit, first call: {time.perf_counter() - start:.2f} s")
fit.summary()
print(f"fit and summary, first call: {time.perf_counter() - start:.2f} s")

for call in ("first", "later"):
    start = time.perf_counter()
    statistics = cx.compress_groups(*train, 2410)
    pooled = jax.block_until_ready(cx.pool(statistics))
    print(f"pool, {call} call: {time.perf_counter() - start:.2f} s, converged: {pooled.converged}")

weak = cx.NormalGamma(np.array([y.mean(), 0, 0, 0]), 0.1, 1, y.var())
report("pooled", pooled.posterior)
report("separate", cx.condition(weak, statistics))
report("common", cx.condition(weak, cx.merge(statistics, axis=0))[None][np.zeros(2410, int)])

start = time.perf_counter()
mixed = sm.MixedLM(train[1], train[0], train[2], exog_re=train[0]).fit(reml=False)
effects = pd.DataFrame(mixed.random_effects).T.reindex(range(2410), fill_value=0).to_numpy()
error = np.sqrt(np.mean((np.sum(test[0] * (mixed.fe_params + effects[test[2]]), 1) - test[1]) ** 2))
print(
    f"MixedLM: {time.perf_counter() - start:.1f} s, converged: {mixed.converged}, "
    f"RMS error {error:.4f}"
)
