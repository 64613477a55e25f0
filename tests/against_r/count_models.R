# pscl's, glmmTMB's and MASS's answers for the models that count_models.py wrote to a folder.
suppressMessages({ library(jsonlite); library(pscl); library(glmmTMB); library(MASS) })

answer <- function(case, d) {
  count <- paste(case$formula, "+ offset(log(t))")
  dist <- if (grepl("nb|negbin", case$family)) "negbin" else "poisson"
  two_part <- as.formula(paste(count, "|", case$zero))
  fit <- switch(sub("_negbin", "", case$family),
    zinb = zeroinfl(two_part, d, weights = w, dist = dist, reltol = 1e-14),
    hurdle = hurdle(two_part, d, weights = w, dist = dist, reltol = 1e-14),
    truncated = glmmTMB(as.formula(count), d, if (dist == "negbin") truncated_nbinom2 else truncated_poisson, weights = w),
    negbin = glm.nb(as.formula(paste(count, "+ g")), d, weights = w, control = glm.control(1e-10, 60))
  )
  is_tmb <- inherits(fit, "glmmTMB")
  errors <- sqrt(diag(if (is_tmb) vcov(fit)$cond else vcov(fit)))
  list(log_lik = if (is_tmb) -fit$fit$objective else as.numeric(logLik(fit)),
       theta = if (is_tmb) sigma(fit) else max(1, fit$theta),
       fitted = unname(predict(fit, type = "response")),
       std_error = unname(errors[names(errors) %in% c("x", "count_x")]))
}
source("tests/against_r/answering.R")
