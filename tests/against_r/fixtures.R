# Simulates the data in tests/fixtures, and records R's answers to calls on it.
# From the top of the project: Rscript tests/against_r/fixtures.R
suppressMessages({
  library(sandwich); library(car); library(lmtest); library(MASS); library(pscl)
  library(splines); library(survival); library(jsonlite)
})
set.seed(1)
n <- 240
d <- data.frame(
  a = sample(c("p", "q", "r"), n, TRUE), b = sample(c("u", "v"), n, TRUE), x = round(rnorm(n), 3),
  z = round(runif(n, 1, 9), 2), t = round(runif(n, .5, 2), 2), w = sample(1:3, n, TRUE),
  firm = sample(20, n, TRUE), year = sample(2001:2005, n, TRUE), s = sample(c("i", "j", "k", "l"), n, TRUE)
)
mu <- d$t * exp(.6 + .3 * d$x + .4 * (d$a == "q") - .3 * (d$b == "v") * (d$a == "r"))
d$y <- rpois(n, mu)
d$wide <- rnbinom(n, 2, mu = 2 * mu)
d$holes <- rpois(n, 2 * mu) * (runif(n) > plogis(-1 + d$x))
d$gone <- d$y * (d$a != "r")
d$a2 <- ifelse(d$a == "r", "r", "pq")
d$birth <- round(runif(n, 1930, 1960), 1); d$entry <- round(runif(n, 1990, 1995), 2)
d$exit <- d$entry + round(rexp(n, .1), 2) + .013; d$died <- rbinom(n, 1, .4)
write.csv(d, "tests/fixtures/simulated.csv", row.names = FALSE, quote = FALSE)
for (name in c("a", "b", "s", "a2")) d[[name]] <- factor(d[[name]])

cases <- list()
case <- function(call, ..., tolerance = 1e-6) {
  cases[[length(cases) + 1]] <<- list(call = unbox(call), tolerance = unbox(tolerance), expect = lapply(list(...), function(v) unname(as.vector(v))))
}
tight <- glm.control(1e-14, 100)
G <- function(f, family = poisson, ...) suppressWarnings(do.call(glm, list(as.formula(f), family, d, offset = log(d$t), control = tight, ...)))
P <- function(f, more = "") sprintf("df.poisson.fit('%s', exposure='t'%s)", f, more)
se <- function(V) sqrt(diag(V))

full <- G("y ~ a * b + x"); small <- G("y ~ a + x"); F <- P("y ~ a * b + x"); S <- P("y ~ a + x")
case(paste0(F, ".tidy()"), estimate = coef(full), std_error = se(vcov(full)))
case(paste0(F, ".glance()"), deviance = deviance(full), null_deviance = full$null.deviance, aic = AIC(full), bic = BIC(full))
case(paste0(F, ".augment().head(9)"), hat = hatvalues(full)[1:9], resid_std = rstandard(full)[1:9], cooks_d = cooks.distance(full)[1:9])
for (k in c("HC0", "HC1", "HC2", "HC3")) case(sprintf("%s.with_vcov('%s').tidy()", F, k), std_error = se(vcovHC(full, k)))
case(paste0(F, ".with_vcov(cluster=['firm', 'year']).tidy()"), std_error = se(vcovCL(full, ~ firm + year)))
case(paste0(F, ".with_vcov('HC1', 'firm').tidy()"), std_error = se(vcovCL(full, ~firm, type = "HC1")))
case(sprintf("pp.anova(%s, %s, test='wald')", S, F), statistic = waldtest(small, full, test = "Chisq")$Chisq)
case(sprintf("pp.anova(%s, %s.with_vcov('HC3'))", S, F), p_value = waldtest(small, full, vcov = vcovHC(full), test = "Chisq")[[4]])
case(sprintf("pp.anova(%s, %s, test='rao')", P("y ~ a2"), P("y ~ 0 + a:b")), statistic = anova(G("y ~ a2"), G("y ~ 0 + a:b"), test = "Rao")$Rao)
case(paste0(F, ".anova(test='wald')"), statistic = Anova(full, test.statistic = "Wald")$Chisq)
case(paste0(F, ".with_vcov('HC1').anova()"), statistic = Anova(full, test.statistic = "Wald", vcov. = vcovHC(full, "HC1"))$Chisq)
case(paste0(F, ".anova(type=1, test='rao')"), statistic = anova(full, test = "Rao")$Rao[-1], tolerance = 1e-5)
summed <- G("y ~ a * b + x", contrasts = list(a = contr.sum, b = contr.sum))
case(paste0(F, ".anova(type=3)"), statistic = Anova(summed, type = 3)[[1]])
case(paste0(F, ".with_vcov('HC0').anova(type=3)"), statistic = Anova(summed, type = 3, test.statistic = "Wald", vcov. = sandwich(summed))$Chisq[-1])
quasi <- Anova(G("wide ~ a * b + x", quasipoisson), test.statistic = "F")
case(paste0(P("wide ~ a * b + x", ", family='quasipoisson'"), ".anova()"), statistic = quasi[1:4, 3], p_value = quasi[1:4, 4], tolerance = 1e-5)
L <- c(0, 1, -1, 0, 2, 0, 0)
case(paste0(F, ".contrast({'a[q]': 1, 'a[r]': -1, 'x': 2})"), estimate = sum(L * coef(full)), std_error = sqrt(L %*% vcov(full) %*% L))
L <- rbind(c(0, 0, 0, 1, 0, 0, 0), c(0, 0, 0, 1, 0, 1, 0), c(0, 0, 0, 1, 0, 0, 1))
case(paste0(F, ".rate_ratios('b', within='a')"), a = levels(d$a), estimate = exp(L %*% coef(full)), conf_low = exp(L %*% coef(full) - qnorm(.975) * se(L %*% vcov(full) %*% t(L))))
case(paste0(F, ".tidy(conf_method='profile')"), conf_low = suppressMessages(confint(full, del = .05))[, 1], tolerance = 1e-4)
AER <- AER::dispersiontest(G("wide ~ a + x"))
case(paste0(P("wide ~ a + x"), ".dispersion_test()"), estimate = AER$estimate, statistic = AER$statistic)

# Aliased and separated terms.
loose <- function(f) suppressWarnings(do.call(glm, list(as.formula(f), poisson, d, offset = log(d$t), control = glm.control(1e-10, 100))))
tests <- anova(loose("y ~ a2 + a + x"))
case(paste0(P("y ~ a2 + a + x"), ".anova(type=1)"), df = tests$Df[-1], statistic = tests$Deviance[-1])
tests <- Anova(loose("gone ~ a + b + x"))
case(paste0(P("gone ~ a + b + x"), ".anova()"), df = tests$Df, statistic = tests[[1]])
case(sprintf("pp.anova(%s, %s, test='rao')", P("gone ~ x"), P("gone ~ a + x")), statistic = anova(G("gone ~ x"), loose("gone ~ a + x"), test = "Rao")$Rao, tolerance = 1e-5)
held <- function(value) deviance(glm(gone ~ I(a == "q") + x, poisson, d, offset = log(t) + value * (a == "r"), control = tight)) - deviance(loose("gone ~ a + x")) - qchisq(.95, 1)
case(paste0(P("gone ~ a + x"), ".tidy(conf_method='profile').filter(term='a[r]')"), conf_high = uniroot(held, c(-9, 0), tol = 1e-10)$root)

# Absorbed factors are the model with dummies.
dummy <- G("y ~ x + a + factor(firm) + factor(year)"); A <- P("y ~ x + a | firm + year")
case(paste0(A, ".tidy()"), estimate = coef(dummy)[2:4], std_error = se(vcov(dummy))[2:4])
case(paste0(A, ".glance()"), aic = AIC(dummy), df_residual = dummy$df.residual, null_deviance = dummy$null.deviance)
case(paste0(A, ".with_vcov('HC3').tidy()"), std_error = se(vcovHC(dummy))[2:4])
case(paste0(A, ".with_vcov(cluster='firm').tidy()"), std_error = se(vcovCL(dummy, ~firm))[2:4])
case(paste0(A, ".anova()"), statistic = Anova(dummy)[1:2, 1])
case(paste0(A, ".absorbed()"), estimate = c(coef(dummy)[1] + c(0, coef(dummy)[5:23]), 0, coef(dummy)[24:27]))

# Other families and bases.
NB <- function(f) do.call(glm.nb, list(as.formula(paste(f, "+ offset(log(t))")), d, weights = d$w, control = glm.control(1e-12, 100)))
nb <- NB("wide ~ a + x"); N <- P("wide ~ a + x", ", family='negbin', weights='w'")
case(paste0(N, ".tidy()"), estimate = coef(nb), std_error = se(vcov(nb)))
case(paste0(N, ".glance()"), theta = nb$theta, theta_std_error = nb$SE.theta, null_deviance = nb$null.deviance, aic = AIC(nb), tolerance = 1e-4)
case(paste0(N, ".with_vcov('HC3').tidy()"), std_error = se(vcovHC(nb)))
case(paste0(N, ".anova()"), statistic = nb$twologlik - c(NB("wide ~ x")$twologlik, NB("wide ~ a")$twologlik))
zi <- zeroinfl(holes ~ a + x + offset(log(t)) | x, d, reltol = 1e-15); Z <- P("holes ~ a + x", ", family='zip', zero='~ x'")
case(paste0(Z, ".tidy()"), estimate = coef(zi), std_error = se(vcov(zi)), tolerance = 1e-4)
case(paste0(Z, ".with_vcov(cluster='firm').tidy()"), std_error = se(vcovCL(zi, d$firm)), tolerance = 1e-4)
case(paste0(Z, ".predict(df.head(6), 'zero')"), fitted = predict(zi, type = "zero")[1:6], tolerance = 1e-5)
curved <- G("y ~ b * ns(z, 3) + poly(x, 3)"); C <- P("y ~ b * ns(z, 3) + poly(x, 3)")
case(paste0(C, ".tidy()"), estimate = coef(curved))
beyond <- predict(glm(y ~ ns(z, knots = c(3, 6)), poisson, d, control = tight), data.frame(z = c(-5, 1, 5, 12, 30)), se.fit = TRUE)
case("df.poisson.fit('y ~ ns(z, knots=[3, 6])').predict(pl.DataFrame({'z': [-5, 1, 5, 12, 30]}), 'link', conf_level=0.95)", fitted = beyond$fit, fitted_high = beyond$fit + qnorm(.975) * beyond$se.fit)

# Tables and rates.
years <- pyears(Surv(exit - entry, died) ~ tcut(entry, c(0, 1995, 2005, 9999)) + tcut(entry - birth, c(0, 50, 65, 999)), d, scale = 1)
filled <- years$pyears > 0
case("df.xtab.person_time('entry', 'exit', 'died', breaks={'age': [50, 65], 'period': [1995, 2005]}, origin={'age': 'birth'})", events = years$event[filled], time = years$pyears[filled])
mh <- mantelhaen.test(table(d$b, d$died, d$s), correct = FALSE)
case("df.xtab.odds_ratios('b', 'died', strata='s')", estimate = mh$estimate, conf_low = mh$conf.int[1], conf_high = mh$conf.int[2])
case("df.xtab.test('a', 'year', 'cmh', strata='s')", statistic = mantelhaen.test(table(d$a, d$year, d$s))$statistic)
case("df.head(60).xtab.test('a', 's', 'fisher')", p_value = fisher.test(table(d$a[1:60], d$s[1:60]))$p.value)
case("df.xtab.test('b', 'year', 'fisher')", p_value = fisher.test(table(d$b, d$year), workspace = 2e7)$p.value)
Y <- tapply(d$y, d[c("s", "b")], sum); Time <- tapply(d$t, d[c("s", "b")], sum)
crude <- poisson.test(rev(colSums(Y)), rev(colSums(Time)))
case("df.poisson.rate_ratios('y', 't', 'b')", estimate = crude$estimate, conf_low = crude$conf.int[1], conf_high = crude$conf.int[2], p_value = crude$p.value)
both <- rowSums(Time); top <- sum(Y[, 2] * Time[, 1] / both); bottom <- sum(Y[, 1] * Time[, 2] / both)
spread <- sqrt(sum(rowSums(Y) * Time[, 1] * Time[, 2] / both^2) / top / bottom)
case("df.poisson.rate_ratios('y', 't', 'b', strata='s')", estimate = top / bottom, conf_low = top / bottom * exp(-qnorm(.975) * spread))
standard <- "standard=pl.DataFrame({'s': list('lkji'), 'weight': [4, 3, 2, 1], 'rate': [4.0, 3, 2, 1]})"
rate <- colSums(1:4 / 10 * Y / Time); variance <- colSums((1:4 / 10 / Time)^2 * Y)
case(sprintf("df.poisson.standardize('y', 't', strata='s', by='b', %s)", standard), rate = rate, conf_low = qgamma(.025, rate^2 / variance, scale = variance / rate))
smr <- poisson.test(sum(d$y), sum(1:4 * Time))
case(sprintf("df.poisson.standardize('y', 't', strata='s', method='indirect', %s)", standard), smr = smr$estimate, conf_high = smr$conf.int[2])

# Shrinkage.
library(mgcv)
curve <- function(f, more, r, family) {
  m <- gam(as.formula(paste(r, "+ offset(log(t))")), family, d, method = "REML", knots = list(year = seq(0, 5, length = 5)))
  link <- predict(m, d[1:9, ], se.fit = TRUE); z <- if (m$scale.estimated) qt(.975, m$df.residual) else qnorm(.975)
  case(paste0(P(f, more), ".predict(df.head(9), conf_level=0.95)"), fitted = exp(link$fit), fitted_low = exp(link$fit - z * link$se.fit), tolerance = 1e-3)
  case(paste0(P(f, more), ".glance()"), edf = sum(m$edf), deviance = deviance(m), df_residual = m$df.residual, scale = sqrt(m$sig2), tolerance = 2e-3)
  m
}
m <- curve("holes ~ a + s(x)", "", "holes ~ a + s(x, bs = 'cr')", poisson)
case(paste0(P("holes ~ a + s(x)"), ".with_vcov('HC1').tidy()"), std_error = se(vcov(m, sandwich = TRUE))[1:3], tolerance = 1e-3)
case(paste0(P("holes ~ a + s(x)"), ".predict(df.head(2).with_columns(x=pl.Series([-9, 9])), 'link')"), fitted = predict(m, transform(d[1:2, ], x = c(-9, 9))), tolerance = 1e-3)
case(paste0(P("holes ~ a + s(x)"), ".augment().head(9)"), hat = m$hat[1:9], tolerance = 1e-3)
m <- curve("holes ~ b + s(x, k=5, by=b)", ", family='quasipoisson'", "holes ~ b + s(x, k = 5, by = b, bs = 'cr')", quasipoisson)
m <- curve("wide ~ s(x) + s(year, k=5, period=5)", ", family='negbin'", "wide ~ s(x, bs = 'cr') + s(year, k = 5, bs = 'cc')", nb())
d$Firm <- factor(d$firm)
m <- curve("wide ~ s(x) + (1 | firm) + (1 | s)", "", "wide ~ s(x, bs = 'cr') + s(Firm, bs = 're') + s(s, bs = 're')", poisson)
for (own in list(list("wide ~ a + x + (1 | firm) + (1 | firm:year)", "poisson", poisson), list("holes ~ x + (1 | a)", "negbin", glmmTMB::nbinom2))) {
  m <- glmmTMB::glmmTMB(as.formula(paste(own[[1]], "+ offset(log(t))")), transform(d, firm = Firm, year = factor(year)), own[[3]])
  call <- P(own[[1]], sprintf(", family='%s'", own[[2]])); link <- predict(m, se.fit = TRUE)
  effects <- as.data.frame(glmmTMB::ranef(m))[1:3, ]; limits <- confint(m, "theta_")
  case(paste0(call, ".tidy()"), estimate = glmmTMB::fixef(m)$cond, std_error = se(vcov(m)$cond), tolerance = 1e-3)
  case(paste0(call, ".glance()"), aic = AIC(m), df_residual = df.residual(m))
  case(paste0(call, ".variances()"), std_dev = limits[, 3], conf_high = limits[, 2], tolerance = 5e-3)
  case(paste0(call, ".random_effects().head(3)"), estimate = effects$condval, std_error = effects$condsd, tolerance = 5e-3)
  case(paste0(call, ".predict(df.head(9), 'link', conf_level=0.95)"), fitted_high = (link$fit + qnorm(.975) * link$se.fit)[1:9], tolerance = 1e-3)
}
X <- cbind(d$x / sqrt(mean((d$x - mean(d$x))^2)), model.matrix(~ 0 + a, d), model.matrix(~ 0 + Firm, d))
m <- glmnet::cv.glmnet(X, d$y, offset = log(d$t), lambda = c(.3, .1, .03, .01), alpha = .7, family = "poisson", foldid = d$year - 2000, standardize = FALSE, control = list(thresh = 1e-14))
case(paste0(P("y ~ x + a + C(firm)", ", penalty=pp.Penalty([.3, .1, .03, .01], .7, 'year')"), ".path()"),
     cv_deviance = m$cvm, cv_std_error = m$cvsd, n_nonzero = m$nzero, deviance = deviance(m$glmnet.fit), tolerance = 1e-4)

# Designs, series and clusters.
suppressMessages(library(survey))
d$lone <- ifelse(d$s == "l", 1, d$year); d$N <- 300
for (own in list(
  list("'w', 's', 'year'", ~year, ~s, NULL, "fail"), list("'z', 's', fpc=pl.lit(300)", ~1, ~s, ~N, "fail"), list("'z', psu='firm'", ~firm, NULL, NULL, "fail"),
  list("'z', 's', 'lone', lonely='adjust'", ~lone, ~s, NULL, "adjust"), list("'z', 's', 'lone', pl.lit(300), lonely='certainty'", ~lone, ~s, ~N, "certainty")
)) {
  options(survey.lonely.psu = own[[5]])
  design <- subset(svydesign(own[[2]], strata = own[[3]], weights = if (substr(own[[1]], 2, 2) == "w") ~w else ~z, fpc = own[[4]], data = d, nest = TRUE), x > -1)
  on <- function(call) sprintf("df.with_columns(lone=pl.when(s='l').then(1).otherwise('year')).%s", sub("@", sprintf("survey=pp.Survey(%s, subset='x > -1')", own[[1]]), call))
  m <- svyglm(wide ~ a + x + offset(log(t)), design, family = quasipoisson(), control = tight); fit <- "poisson.fit('wide ~ a + x', exposure='t', @)"
  case(on(paste0(fit, ".tidy()")), std_error = SE(m), p_value = coef(summary(m))[, 4], conf_low = confint(m)[, 1])
  case(on(paste0(fit, ".glance()")), deviance = deviance(m), df_errors = m$df.residual)
  case(on(paste0(fit, ".anova().head(1)")), statistic = regTermTest(m, ~a)$Ftest, p_value = regTermTest(m, ~a)$p)
  test <- svychisq(~ a + died, design)
  case(on("xtab.test('a', 'died', @)"), statistic = test$statistic, df = test$parameter[1], df_denominator = test$parameter[2], p_value = test$p.value)
  share <- svyciprop(~ I(a == "p"), subset(design, b == "u"))
  case(on("xtab.shares('a', 'b', @).head(1)"), share = share, conf_low = confint(share)[1], conf_high = confint(share)[2], tolerance = 1e-5)
  means <- svyby(~wide, ~b, design, svymean); ratio <- svyratio(~wide, ~t, design)
  case(on("poisson.describe('wide', 'b', @)"), mean = coef(means), std_error = SE(means), variance = coef(svyby(~wide, ~b, design, svyvar)))
  case(on("poisson.rates('wide', 't', @)"), rate = coef(ratio), std_error = SE(ratio))
  case(on("xtab.to_cells('a', @)"), n = svytable(~a, design))
}
holed <- transform(d, a = replace(a, x > 1, NA))
test <- svychisq(~ a + died, subset(svydesign(~year, strata = ~s, weights = ~w, data = holed, nest = TRUE), !is.na(a)))
case("df.with_columns(a=pl.when(pl.col('x') <= 1).then('a')).xtab.test('a', 'died', survey=pp.Survey('w', 's', 'year'))", statistic = test$statistic, p_value = test$p.value)
case("df.xtab.shares('b').head(1)", conf_low = prop.test(sum(d$b == "u"), n, correct = FALSE)$conf.int[1])
case(paste0(F, ".with_vcov(cluster=['firm', 'year', 'birth']).tidy()"), std_error = se(vcovCL(full, ~ firm + year + birth)))
series <- "df.with_row_index().with_columns(day=pl.date(2000, 1, 31).dt.offset_by(pl.format('{}mo', 'index'))).filter(pl.col('a') != 'r').reverse()"
kept <- d$a != "r"; m <- glm(wide ~ x, poisson, d[kept, ], control = tight); fit <- paste0(series, ".poisson.fit('wide ~ x')")
scores <- matrix(0, n, 2); scores[kept, ] <- estfun(m); lagged <- function(l) crossprod(scores[-(1:l), ], scores[1:(n - l), ]) * (1 - l / 5)
half <- Reduce(`+`, lapply(1:4, lagged))
case(paste0(fit, ".with_vcov(pp.HAC('day')).tidy()"), std_error = se(vcov(m) %*% (crossprod(scores) + half + t(half)) %*% vcov(m)))
residual <- replace(rep(NA, n), kept, residuals(m, "pearson"))
case(paste0(fit, ".autocorrelation('day', 5)"), autocorrelation = acf(residual, 5, plot = FALSE, na.action = na.pass)$acf[-1])
case(sprintf("df.with_row_index().poisson.fit('y ~ a + x', exposure='t').autocorrelation('index', 3).tail(1)"), p_value = Box.test(residuals(small, "pearson"), 3, "Ljung")$p.value)
case(paste0(S, ".with_vcov(pp.HAC(pl.col('firm') / 12, 3)).tidy()"), std_error = se(vcovPL(small, cluster = 1:n, order.by = d$firm, lag = 3, adjust = FALSE)))
jackknife <- function(m, g) {
  X <- model.matrix(m); W <- m$weights; H <- crossprod(X, X * W)
  moves <- sapply(unique(g), function(k) ginv(H - crossprod(X[g == k, ], (X * W)[g == k, ])) %*% colSums(estfun(m)[g == k, ]))
  sqrt(rowSums(moves^2) * (1 - 1 / ncol(moves)))
}
errors <- jackknife(G("wide ~ x + z + factor(year) + Firm"), d$firm)
case(paste0(P("wide ~ x + z | firm + year", ", vcov='HC3', cluster='firm'"), ".tidy()"), std_error = errors[2:3])
case(paste0(P("wide ~ x + z + C(year) + C(firm)", ", vcov='HC3', cluster='firm'"), ".tidy().head(8)"), std_error = c(NA, errors[2:7], NA))
case(paste0(P("wide ~ x + z | s + year", ", vcov='HC3', cluster='firm'"), ".tidy()"), std_error = jackknife(G("wide ~ x + z + s + factor(year)"), d$firm)[2:3])
m <- G("y ~ ns(z, 3, Boundary.knots = c(2, 8)) + sin(2 * pi * x)")
case(paste0(P("y ~ ns(z, 3, boundary=[2, 8]) + sin(2 * pi * x)"), ".tidy()"), estimate = coef(m))

writeLines(c("[", paste0(sapply(cases, toJSON, digits = I(12), na = "null"), c(rep(",", length(cases) - 1), "")), "]"), "tests/fixtures/r_answers.json")
