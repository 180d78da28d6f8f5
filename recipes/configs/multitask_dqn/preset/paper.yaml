# Each env has its published values, in ../env.
{}
