//! What the kernels compute, against figures and models that owe nothing to the scalar reference.

mod q8_0;
mod recover;
mod rope;
mod row;
