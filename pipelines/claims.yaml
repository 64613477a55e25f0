# A pandera schema, as DataFrameSchema.to_yaml writes one.
schema_type: polars_dataframe
columns:
  age:
    in_range: {min_value: 17, max_value: 100}
  days:
    in_range: {min_value: 0, max_value: 366}
  claims:
    greater_than_or_equal_to: 0
