"""Investment by 11 US firms, 1935–1954 (Grunfeld's data): fits compared, checked and plotted."""

import statsmodels.api as sm

import conjax as cx

data = sm.datasets.grunfeld.load_pandas().data.astype({"year": int})
formula = "invest ~ value + capital"

# Do the firms share one regression, have their own, or come from one population?
fits = {
    "common": cx.fit(formula, data),
    "separate": cx.fit(formula, data, by="firm"),
    "pooled": cx.fit(formula, data, by="firm", prior="pooled"),
}
print(cx.compare_fits(fits, data).round(1), end="\n\n")


def measure_autocorrelation(fit):
    """Returns the correlation between a firm's standardized residuals in consecutive years."""
    rows = data.assign(residual=fit.compute_residuals(data).standardized).sort_values("year")
    return rows.residual.corr(rows.groupby("firm").residual.shift())


# The residuals persist from year to year, which none of those models allows for.
fits["pooled, AR(1)"] = cx.fit(
    formula, data, by="firm", prior="pooled", noise="ar1", order_by="year"
)
autocorrelations = {
    name: measure_autocorrelation(fits[name]) for name in ("pooled", "pooled, AR(1)")
}
for name, autocorrelation in autocorrelations.items():
    print(f"Residual autocorrelation of {name}: {autocorrelation:.2f}")
comparison = cx.compare_fits(fits, data)
print("", comparison.round(1), sep="\n", end="\n\n")

best = fits[comparison.name[0]]
population = best.summarize_population()
print(best.summarize_groups().round(2), population.round(3), sep="\n\n", end="\n\n")
print("Does a dollar of capital predict more investment than a dollar of market value?")
print(best.compute_contrast("capital - value")[["firm", "mean", "prob_positive"]].round(2))

best.plot().savefig("investment_coefficients.png")
best.plot_residuals(data).savefig("investment_residuals.png")
print("\nWrote investment_coefficients.png and investment_residuals.png.")
