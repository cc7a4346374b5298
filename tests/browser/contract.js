// Holding requests and their answers against the OpenAPI document.

import Ajv from "ajv/dist/2020.js";

export class Contract {
  #ajv = new Ajv({ strict: false, validateFormats: false });

  constructor(document) {
    this.paths = document.paths;
    this.#ajv.addSchema(document, "api");
  }

  /** What is wrong with one exchange. A request that was refused need not fit. */
  check(method, path, sent, status, answered) {
    const fits = (template) => new RegExp(`^${template.replaceAll(/\{\w+\}/g, "[^/]+")}$`).test(path);
    const template = path in this.paths ? path : Object.keys(this.paths).find(fits);
    const operation = this.paths[template]?.[method.toLowerCase()];
    const outcome = status < 400 ? String(status) : "default";
    if (!operation?.responses[outcome]) return [`${method} ${path} with ${status} is not in the document`];
    const faultsOf = (text, ...place) => {
      const keys = ["paths", template, method.toLowerCase(), ...place, "content", "application/json", "schema"];
      const validate = this.#ajv.getSchema(
        `api#/${keys.map((key) => encodeURIComponent(key.replaceAll("/", "~1"))).join("/")}`,
      );
      if (validate?.(JSON.parse(text))) return [];
      return [`${method} ${path}, ${place[0]}: ${validate ? this.#ajv.errorsText(validate.errors) : "no schema"}`];
    };
    return [
      ...(sent && status < 400 ? faultsOf(sent, "requestBody") : []),
      ...(answered ? faultsOf(answered, "responses", outcome) : []),
    ];
  }
}
