# mgcv's, glmmTMB's and glmnet's answers for the models that shrunk_models.py wrote to a folder.
suppressMessages({ library(jsonlite); library(mgcv); library(glmmTMB); library(glmnet) })

smooth <- function(case, d) {
  family <- if (case$family == "negbin") nb() else case$family
  fit <- gam(as.formula(case$formula), family, d, weights = w, method = "REML", knots = list(month = seq(0, 12, length = 6)))
  link <- predict(fit, se.fit = TRUE)
  list(link = unname(link$fit), error = unname(link$se.fit), edf = sum(fit$edf), criterion = 2 * unname(fit$gcv.ubre),
       sp = unname(fit$sp), at_ours = at_ours(case, d, fit))
}

# mgcv's own criterion at our precisions. Each of `curves` has a penalty of 1 in our units.
at_ours <- function(case, d, fit) {
  sp <- mapply(function(term, log, curve) {
    if (inherits(term, "random.effect")) return(exp(log) / term$S[[1]][1, 1])
    b <- qr.solve(PredictMat(term, d), unlist(curve) * if (term$by == "NA") 1 else d[[term$by]] == term$by.level)
    exp(log) / drop(b %*% term$S[[1]] %*% b)
  }, fit$smooth, unlist(case$logs), case$curves)
  family <- if (case$family == "negbin") nb(theta = case$theta) else case$family
  again <- gam(as.formula(case$formula), family, d, weights = w, method = "REML", sp = pmin(sp, 1e10 * pmax(fit$sp, 1)),
               knots = list(month = seq(0, 12, length = 6)))
  2 * unname(again$gcv.ubre)
}

random <- function(case, d) {
  fit <- glmmTMB(as.formula(case$formula), d, if (case$family == "negbin") nbinom2 else poisson, weights = w)
  link <- predict(fit, se.fit = TRUE)
  list(log_lik = -fit$fit$objective, link = unname(link$fit), error = unname(link$se.fit), sound = fit$sdr$pdHess,
       std_error = unname(sqrt(diag(vcov(fit)$cond))))
}

penalty <- function(case, d) {
  spread <- function(x) sqrt(cov.wt(cbind(x), d$w, method = "ML")$cov[1])
  x <- cbind(d$x / spread(d$x), d$z / spread(d$z), model.matrix(~ 0 + a, d), model.matrix(~ 0 + g, d), model.matrix(~ 0 + h, d))
  fit <- cv.glmnet(x, d$y, d$w, log(d$t), unlist(case$strengths), family = "poisson", alpha = case$l1_ratio, foldid = d$fold + 1,
                   standardize = FALSE, control = list(thresh = 1e-13, maxit = 1e7))
  b <- as.matrix(fit$glmnet.fit$beta)
  cost <- fit$lambda * (case$l1_ratio * colSums(abs(b)) + (1 - case$l1_ratio) / 2 * colSums(b^2))
  list(cv = fit$cvm, error = fit$cvsd, criterion = unname(deviance(fit$glmnet.fit) / 2 / sum(d$w) + cost))
}

answer <- function(case, d) get(case$kind)(case, d)
source("tests/against_r/answering.R")
