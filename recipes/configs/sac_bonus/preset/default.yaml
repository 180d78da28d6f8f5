# Each env's own values, from ../env.
{}
