# Writes `answer(case, d)` for each case in the folder that the script was given.
folder <- commandArgs(TRUE)[1]

# Compiled code ignores R's time limits, so each case gets a process that can be stopped.
within_time <- function(case, seconds = 10) {
  d <- read.csv(file.path(folder, paste0(case$id, ".csv")), stringsAsFactors = TRUE)
  job <- parallel::mcparallel(tryCatch(suppressWarnings(answer(case, d)), error = function(e) list(failure = conditionMessage(e))))
  found <- parallel::mccollect(job, wait = FALSE, timeout = seconds)[[1]]
  if (is.null(found)) tools::pskill(job$pid, tools::SIGKILL)
  if (is.null(found)) list(failure = "out of time") else found
}
answers <- lapply(read_json(file.path(folder, "cases.json")), within_time)
write_json(answers, file.path(folder, "answers.json"), digits = I(17), na = "null", null = "null")
