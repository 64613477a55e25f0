# R's answers for the models that random_models.py wrote to a folder.
suppressMessages({ library(jsonlite); library(sandwich) })
folder <- commandArgs(TRUE)[1]
library(splines)

answer <- function(case) {
  d <- read.csv(file.path(folder, paste0(case$id, ".csv")), na.strings = "", colClasses = unlist(case$classes))
  d <- d[complete.cases(d[unlist(case$used)]), ]
  d <- d[d$w > 0 & d$k > 0, ]
  d <- d[rep(seq_len(nrow(d)), d$k), ]
  for (name in names(case$levels)) d[[name]] <- droplevels(factor(d[[name]], unlist(case$levels[[name]])))
  formula <- as.formula(case$formula)
  control <- glm.control(1e-8, 200)
  if (case$family == "zip") {
    fit <- pscl::zeroinfl(formula, d, weights = w, offset = log(t), reltol = 1e-14)
    return(list(log_lik = as.numeric(logLik(fit)), estimate = unname(coef(fit))))
  }
  if (isTRUE(case$likelihood_only)) {
    # Wherever glm.nb stops, converged or not, the likelihood there is one to reach.
    at <- function(theta) tryCatch({
      with_offset <- as.formula(paste(case$formula, "+ offset(log(t))"))
      fit <- if (is.na(theta)) MASS::glm.nb(with_offset, d) else MASS::glm.nb(with_offset, d, init.theta = theta)
      # dnbinom loses digits at a huge theta.
      sum(if (fit$theta > 1e6) dpois(d$y, fitted(fit), log = TRUE) else dnbinom(d$y, fit$theta, mu = fitted(fit), log = TRUE))
    }, error = function(e) NA)
    reached <- sapply(c(NA, 0.3, 10), at)
    if (all(is.na(reached))) stop("glm.nb failed")
    return(list(log_lik = max(reached, na.rm = TRUE)))
  }
  if (case$family == "negbin") {
    fit <- MASS::glm.nb(as.formula(paste(case$formula, "+ offset(log(t))")), d, weights = w, control = glm.control(1e-10, 60))
    if (!is.null(fit$th.warn)) stop("theta did not converge")
  } else {
    fit <- glm(formula, case$family, d, weights = w, offset = log(t), control = control)
    first <- fit
    # R takes its errors from the weights before the last step, so take two more.
    for (again in 1:2) fit <- update(fit, start = ifelse(is.na(coef(fit)), 0, coef(fit)))
  }
  result <- list(
    estimate = unname(coef(fit)), fitted = unname(fitted(fit))[!duplicated(d$row)],
    deviance = deviance(fit), null_deviance = fit$null.deviance, df_residual = fit$df.residual,
    pearson_chi2 = sum(residuals(fit, "pearson")^2), aic = AIC(fit), theta = fit$theta,
    hat = unname(hatvalues(fit))[!duplicated(d$row)]
  )
  if (case$family != "negbin") result$vanishing <- unname(fitted(fit) < 0.5 * fitted(first) | fitted(fit) < 3e-16)[!duplicated(d$row)]
  errors <- switch(case$vcov, model = vcov(fit, complete = FALSE), cluster = vcovCL(fit, cluster = d$g), vcovHC(fit, case$vcov))
  result$std_error <- unname(sqrt(diag(errors)))
  result
}

cases <- read_json(file.path(folder, "cases.json"))
answers <- lapply(cases, function(case) tryCatch(suppressWarnings(answer(case)), error = function(e) list(error = conditionMessage(e))))
write_json(answers, file.path(folder, "answers.json"), digits = I(17), na = "null", null = "null")
