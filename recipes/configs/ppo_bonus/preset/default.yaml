# Each env's own values, from ../env.
encoder: {size: "${bonus.embedding_size}"}
