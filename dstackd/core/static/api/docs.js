const docs = document.getElementById("docs");

document.documentElement.classList.toggle("dark-mode", matchMedia("(prefers-color-scheme: dark)").matches);

SwaggerUIBundle({
  domNode: docs,
  url: docs.dataset.url,
  validatorUrl: null, // The default is a service elsewhere.
  deepLinking: true,
  filter: true,
  defaultModelsExpandDepth: -1, // Each operation shows its own schemas.
});
