// MLflow applies a saved view only while the address has no search in it, and then writes the view's search there.
// After a reload or Back, it therefore takes the columns and charts from the browser's storage, which lacks them.
// This answers that look-up with those of the view. If MLflow stores them otherwise one day, it does nothing.
(() => {
  const getItem = Storage.prototype.getItem;
  const views = new Map();

  function savedView(experiment, key) {
    const request = new XMLHttpRequest();
    request.open("GET", `ajax-api/2.0/mlflow/experiments/get?experiment_id=${experiment}`, false);
    request.send();
    const tag = JSON.parse(request.response).experiment?.tags?.find((tag) => tag.key === `mlflow.sharedViewState.${key}`);
    const { selectedColumns, compareRunSections, compareRunCharts } = JSON.parse(JSON.parse(tag.value).state);
    return { selectedColumns, compareRunSections, compareRunCharts };
  }

  Storage.prototype.getItem = function (name) {
    const stored = getItem.call(this, name);
    const [, experiment, key] = location.hash.match(/experiments\/(\d+).*viewStateShareKey=(hpo-\w+)/) ?? [];
    if (!key || !/ExperimentPage.*ReactComponentState/.test(name)) return stored;
    try {
      if (!views.has(key)) views.set(key, savedView(experiment, key));
      return JSON.stringify({ ...JSON.parse(stored), ...views.get(key) });
    } catch {
      return stored;
    }
  };
})();
