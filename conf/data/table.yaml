# One file, in which two values of a column mark the source and the target.
defaults: [base/tables, _self_]
kind: table
file: ???
column: ???
source: ???
target: ???
